"""Calls a live model as a stored run says that it was called."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opscope.errors import InputError
from opscope.ops.arguments import Contents, outputs
from opscope.ops.identity import path_name
from opscope.ops.unit import Unit
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairing.matching import is_cached
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.precision import of_dtype
from opscope.values.diff.rerun.guide import as_tensor
from opscope.values.diff.rerun.stored_arguments import stored_arguments
from opscope.values.diff.rows import StoredOp, StoredTensor
from opscope.values.diff.side import Side


class CannotRerun(Exception):
    """The runs lack something that a rerun needs."""


class StoredCalls:
    """Serves a round and the decoding steps after it, which share the model's own cache."""

    def __init__(
        self,
        units: Sequence[Unit],
        parameters: Mapping[str, Tensor],
        reference: Side,
        candidate: Side,
    ) -> None:
        self._units = {unit.path: unit for unit in units}
        self._parameters, self._reference, self._candidate = parameters, reference, candidate
        self._results: list[Any] = []
        self._dtypes: dict[str, torch.dtype] = {}
        self._device = next((p.device for p in parameters.values()), torch.device("cpu"))
        self._checked: set[str] = set()

    @contextlib.contextmanager
    def weights_of(self, match: Match) -> Iterator[None]:
        """Check that the model is the reference, and lend it weights that training has changed."""
        lent: dict[Tensor, Tensor] = {}
        trained = {p.reference: p for p in match.pairs if p.is_trained}
        try:
            for row in (row for row in match.reference.tensors if row.role == "parameter"):
                parameter = self._parameters.get(full_name(row))
                if parameter is None:
                    continue
                self._dtypes[row.dtype] = parameter.dtype
                if row not in trained:
                    self._check(row, parameter)
                elif parameter not in lent:
                    values = self._stored(trained[row])
                    lent[parameter] = parameter.data
                    parameter.data = values.to(parameter)
            yield
        finally:
            for parameter, data in lent.items():
                parameter.data = data

    def _check(self, row: StoredTensor, parameter: Tensor) -> None:
        name = full_name(row)
        if name in self._checked or row.l2_norm is None or row.note:
            return
        self._checked.add(name)
        norm = float(torch.linalg.vector_norm(parameter.detach(), dtype=torch.float64))
        roundoff = max(of_dtype(row.dtype).roundoff, torch.finfo(parameter.dtype).eps, 1e-4)
        if tuple(parameter.shape) != row.shape or not math.isclose(
            norm, row.l2_norm, rel_tol=roundoff, abs_tol=1e-6
        ):
            raise InputError(
                f'replay: the model\'s "{name}" is {list(parameter.shape)} with norm {norm:.6g}, '
                f"and the reference run's is {list(row.shape or ())} with norm {row.l2_norm:.6g}; "
                "give the model that the first run recorded"
            )

    def repeat(self, match: Match) -> None:
        round = match.reference
        calls = [op for op in round.outermost() if op.kernel is None and op.path in self._units]
        if not calls:
            raise CannotRerun("it has none of the modules that the reference run called")
        if round.is_decode and any(op.path for op in calls):
            raise CannotRerun("a decoding step needs the root's rows, which hold its cache")
        pairs = {pair.reference: pair for pair in match.pairs}
        differentiated = {op.forward: op for op in round.ops if op.forward}
        ends = []
        with torch.set_grad_enabled(bool(differentiated)):
            for op in calls:
                result = self._call(op, pairs, differentiated.get(op))
                self._results = [*self._results[-len(calls) :], *self._results[:1], result]
                rows = differentiated[op].tensors if op in differentiated else []
                wanted = {row.index for row in rows if row.role == "input"}
                tensors = enumerate(outputs(result).tensors)
                ends += [t for index, (_, t) in tensors if index in wanted and t.requires_grad]
        # The guide puts the candidate's gradients in the place of these.
        if ends:
            torch.autograd.backward(ends, list(map(torch.zeros_like, ends)))

    def _call(
        self, op: StoredOp, pairs: Mapping[StoredTensor, Pair], backward: StoredOp | None
    ) -> Any:
        unit = self._units[op.path]
        module = unit.module()
        inputs = [row for row in op.tensors if row.role == "input"]
        leaving = {
            row.index for row in (backward.tensors if backward else ()) if row.role == "output"
        }
        value_of = partial(self._input, pairs, leaving)
        arguments = stored_arguments(op, (row for row in inputs if not is_cached(row)), value_of)

        # The scalars hold the module's attributes too.
        accepted = inspect.signature(module.forward).parameters
        given = {(row.argument or "").partition(".")[0] for row in inputs}
        arguments = {
            name: self._as_returned(value)
            for name, value in arguments.items()
            if name in accepted or name in given or name not in vars(module)
        }
        # A prompt's cache is empty, and the model makes one like it.
        cached = [
            row for row in inputs if is_cached(row) and len(row.shape or ()) > 2 and row.l2_norm
        ]
        for name in {(row.argument or "").partition(".")[0] for row in cached}:
            caches = [
                cache for result in self._results for _, cache in Contents([("", result)]).caches
            ]
            if not caches:
                raise CannotRerun(
                    f"the rounds that filled the cache of round {op.round} are not there"
                )
            arguments[name] = caches[-1]

        numbered = sorted(filter(str.isdecimal, arguments), key=int)
        in_order = [*unit.argument_names[: int(numbered[0])], *numbered] if numbered else []
        return module(*[arguments.pop(name, None) for name in in_order], **arguments)

    def _input(
        self, pairs: Mapping[StoredTensor, Pair], leaving: set[int], row: StoredTensor
    ) -> Tensor:
        values = self._reference.values(row)
        if values is not None:
            tensor = as_tensor(values, row)
        elif 0 in (row.shape or ()):
            tensor = torch.empty(row.shape or (), dtype=getattr(torch, row.dtype))
        elif not row.is_float and row.min is not None and row.min == row.max:  # as a mask of ones
            tensor = torch.full(row.shape or (), row.min, dtype=getattr(torch, row.dtype))
        elif row in pairs:
            tensor = self._stored(pairs[row])
        else:
            raise CannotRerun(
                f"the values of {row.label} of {path_name(row.op.path)} are in neither run"
            )
        tensor = tensor.to(self._device, self._dtypes.get(row.dtype))
        # Not a leaf, so that the module may write to it.
        return tensor.requires_grad_().clone() if row.index in leaving else tensor

    def _stored(self, pair: Pair) -> Tensor:
        row = pair.reference
        values = self._candidate.values(pair.candidate)
        if values is None or values.size != math.prod(pair.shape):
            raise CannotRerun(
                f"the candidate's {row.label} of {path_name(row.op.path)} is not stored whole"
            )
        return as_tensor(values.reshape(pair.shape), row)

    def _as_returned(self, value: Any) -> Any:
        """An argument with named parts may be an earlier result, such as an encoder's."""
        if isinstance(value, dict):
            for result in reversed(self._results):
                if isinstance(result, Mapping) and result.keys() == value.keys():
                    return result
        return value
