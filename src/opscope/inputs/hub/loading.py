"""The steps of loading, cheapest first, so that a mistake is found before a long download."""

from opscope.errors import InputError
from opscope.inputs.hub.checkpoint import load_config, load_weights
from opscope.inputs.hub.encoder import Encoder
from opscope.inputs.hub.generation import check_room, greedy
from opscope.inputs.hub.loaded import Batch, LoadedModel
from opscope.inputs.hub.options import Options
from opscope.inputs.hub.quiet import quiet
from opscope.inputs.hub.row import Row
from opscope.messages import counted


def load_checked(options: Options) -> LoadedModel:
    with quiet():
        config = load_config(options)
        if options.generate:
            check_room(config, options.generate)
        model = load_weights(config, options)
        batches, description = _sample(Encoder(model, options))
    call = greedy(model, options.generate) if options.generate else model
    return LoadedModel(model, batches, description, call)


def _sample(encoder: Encoder) -> tuple[list[Batch], str]:
    row = Row("the built-in sample")
    kinds = encoder.kinds(row)
    if not kinds:
        raise InputError(
            f"{type(encoder.model).__name__} takes {encoder.model.main_input_name}, for which "
            "there is no built-in sample; give its inputs with --data FILE.safetensors"
        )
    batch = encoder.encode(row)
    description = f"built-in sample {' and '.join(kinds)}"
    if "input_ids" in batch:
        description += f", {counted(batch['input_ids'].shape[-1], 'token')}"
    return [batch], description
