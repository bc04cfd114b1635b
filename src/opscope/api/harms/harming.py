"""`opscope.inspect` with a recipe."""

from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa
from torch import nn

from opscope.api.dumps.dumping import PathLike
from opscope.api.harms.stored import read_harms, recipe_to_try
from opscope.api.running.options import Options
from opscope.api.running.sample_loss import sample_loss
from opscope.errors import InputError
from opscope.inputs.calling import Arguments
from opscope.ops.roots import Roots
from opscope.ops.tree import wrapper_chain
from opscope.precision.casts import release_spare_memory
from opscope.precision.harm.findings import Ranking, rules_text
from opscope.precision.harm.ranking import rank_gemms
from opscope.precision.harm.replay import Call, Replay
from opscope.report.harms import Harms
from opscope.report.progress import progress_bar
from opscope.store.folder import SUGGESTED_RULES, check_free, create_run
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.store.schema import SCHEMAS


def harms_of_call(
    model: nn.Module,
    arguments: Arguments,
    out: PathLike | None,
    options: Options,
    force: bool,
    title: str,
) -> Harms:
    out = None if out is None else Path(out)
    check_free(out, force)
    call = Call(wrapper_chain(model)[-1], arguments)
    ranking = try_recipe(call, options)
    folder = create_run(out, options.kind, title.partition(" ")[0], force)
    recording = Recording(folder, options.kind, options.max_bytes)
    try:
        store_ranking(recording, call, ranking, options)
    finally:
        recording.close()
    return read_harms(folder, title)


def try_recipe(call: Call, options: Options) -> Ranking:
    recipe = recipe_to_try(options)
    if any(hasattr(parameter, "placements") for parameter in call.model.parameters()):
        raise InputError("a sharded model cannot be rerun on its own; inspect it without sharding")
    notices = []
    if recipe.name == "fp8_delayed_scaling":
        recipe = replace(recipe, name="fp8_current_scaling")
        notices = ["one step has no history, so delayed scaling was tried as current scaling"]
    try:
        with progress_bar() as progress:
            ranking = rank_gemms(
                Replay(call, recipe, sample_loss),
                recipe,
                options.keep,
                lambda share: progress(share, "Trying each GEMM"),
            )
    finally:
        release_spare_memory()
    return replace(ranking, notices=notices + ranking.notices)


def store_ranking(recording: Recording, call: Call, ranking: Ranking, options: Options) -> None:
    recipe = recipe_to_try(options).text
    recording.set_model(Roots(call.model).describe())
    rows = [asdict(harm) for harm in ranking.gemms]
    recording.commit({"harms": pa.RecordBatch.from_pylist(rows, SCHEMAS["harms"])})
    writer = recording.writer()
    writer.mark_numbers("harms", "emulated")
    totals = {"under_recipe": ranking.under_recipe, "under_rules": ranking.under_rules}
    writer.update_record(harm={"recipe": recipe, **totals})
    for notice in ranking.notices:
        recording.notice(notice)
    if not current_launch().rank:
        file = recording.folder / SUGGESTED_RULES
        file.write_text(rules_text(ranking.gemms, recipe), encoding="utf-8")
