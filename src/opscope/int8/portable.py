"""A quantised model as plain tensors, which any CPU can rebuild it from without calibration."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opscope.errors import InputError
from opscope.int8.building import assemble
from opscope.int8.conv import Absorbed, QuantizedConv
from opscope.int8.copying import keep_outputs_contiguous, keep_tensors_plain, put
from opscope.int8.module import Tensors
from opscope.int8.survey import refusal, survey
from opscope.int8.swapping import Plan, op_at
from opscope.torch_private.memory import storage_id

# A smaller tensor costs less to store again than to name as an alias.
_SMALLEST_ALIASED = 256
_FIX = "the saved model is damaged, or is of another model"


def export_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors, and the names whose values are stored under another name."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    alike: dict[Any, list[str]] = defaultdict(list)
    storages: set[int] = set()
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f'"{name}" is a {type(value).__name__}; only tensors can be saved')
        tensor = value.contiguous()
        # By value, since a head tied to an embedding has the same codes in other memory.
        if tensor.numel() >= _SMALLEST_ALIASED:
            others = alike[tensor.dtype, tensor.shape, tuple(tensor.view(-1)[-8:].tolist())]
            if twin := next((o for o in others if torch.equal(tensors[o], tensor)), None):
                aliases[name] = twin
                continue
            others.append(name)
        tensors[name] = tensor.clone() if storage_id(tensor) in storages else tensor
        storages.add(storage_id(tensor))
    return tensors, aliases


def restore(skeleton: nn.Module, plan: Plan, state: Tensors) -> nn.Module:
    """Turn a float instance of the model, whose weights do not matter, into the saved one."""
    model = skeleton.eval()
    swaps = _rebuilt_ops(model, plan, state) | _absorbed(model, state)
    rest = {name: t for name, t in state.items() if not _is_under(name, swaps)}
    expected = {n: t for n, t in model.state_dict().items() if not _is_under(n, swaps)}
    _check_fit(rest, expected)
    keep_tensors_plain(model)
    # Before the swaps, while nothing would unpack and repack itself to take part.
    model.load_state_dict(rest, strict=False, assign=any(t.is_meta for t in expected.values()))
    for path, module in swaps.items():
        model = put(model, path, module)
    if any(isinstance(m, QuantizedConv) and m.channels_last for m in swaps.values()):
        keep_outputs_contiguous(model)
    return model.requires_grad_(False)


def _rebuilt_ops(model: nn.Module, plan: Plan, state: Tensors) -> dict[str, nn.Module]:
    found = survey(model)
    swaps: dict[str, nn.Module] = {}
    for path, choice in plan.items():
        if choice.precision == "fp32":
            continue
        op = op_at(found, path)
        if reason := refusal(op.module, choice):
            raise InputError(f'"{path}": {reason}; choose other settings for it')
        prefix = f"{op.path}." if op.path else ""
        own = {n.removeprefix(prefix): t.clone() for n, t in state.items() if n.startswith(prefix)}
        if choice.activation_range is not None and "input_range" in own:
            own["input_range"] = torch.tensor(choice.activation_range, dtype=torch.float32)
        try:
            swaps |= dict.fromkeys(op.paths, assemble(op.module, choice, own))
        except ValueError as error:
            raise InputError(
                f'"{path}" in {choice.precision}: {error}; the plan does not fit the saved '
                "tensors, or they are damaged"
            ) from None
    return swaps


def _absorbed(model: nn.Module, state: Tensors) -> dict[str, nn.Module]:
    paths = (path for path, _ in model.named_modules())
    return {path: Absorbed() for path in paths if f"{path}.{Absorbed.MARK}" in state}


def _is_under(name: str, modules: Mapping[str, nn.Module]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:length]) in modules for length in range(len(parts)))


def _check_fit(given: Tensors, expected: Tensors) -> None:
    for name, tensor in expected.items():
        if name not in given:
            raise InputError(f'tensor "{name}" is missing; {_FIX}')
        found = given[name]
        if found.shape != tensor.shape or found.is_floating_point() != tensor.is_floating_point():
            raise InputError(
                f'tensor "{name}" is {found.dtype} {list(found.shape)}, but the model has '
                f"{tensor.dtype} {list(tensor.shape)}; {_FIX}"
            )
    for name in given.keys() - expected.keys():
        raise InputError(f'tensor "{name}" has no place in the model; {_FIX}')
