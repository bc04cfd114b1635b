"""Reruns the reference's stored kernels in float64 under a guide, with no model at hand.

A run holds no graph, but equal checksums show which kernel's output is which one's input.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opscope.ops.dispatch import Kernel, kernel_of
from opscope.torch_private.dispatcher import operator_named, pop_mode, push_mode
from opscope.torch_private.memory import storage_id
from opscope.values.diff.explaining.evidence import scalars_in
from opscope.values.diff.judge import working_precision
from opscope.values.diff.pairs import Match
from opscope.values.diff.precision import Precision
from opscope.values.diff.rerun.guide import Guide, as_tensor
from opscope.values.diff.rerun.noise import Noise
from opscope.values.diff.rerun.stored_arguments import stored_arguments
from opscope.values.diff.rows import StoredOp, StoredRound, StoredTensor
from opscope.values.diff.side import Side


class _Unknown(Exception):
    """A value depends on the candidate's, in a way that cannot be followed."""


class KernelReplay:
    takes_all_rounds = False

    def rerun(self, guide: Guide, reference: Side, candidate: Side) -> None:
        for match in guide.matches:
            with torch.no_grad():
                _Trace(match, guide, reference).run()


def has_every_kernel(round: StoredRound) -> bool:
    """Say whether each recorded module has all the kernels that ran inside it."""
    settings = scalars_in(round.settings)
    regions = ("@", "in:", "layer:")
    return settings.get("depth") == "kernel" and all(
        str(name).startswith(regions) for name in settings.get("only", ())
    )


class _Trace:
    def __init__(self, match: Match, guide: Guide, reference: Side) -> None:
        self._round, self._guide, self._reference = match.reference, guide, reference
        self._working = working_precision(match)
        self._is_complete = has_every_kernel(match.reference)
        rows = match.reference.tensors
        self._trained = [pair.reference for pair in match.pairs if pair.is_trained]
        self._last_use = {row.checksum: row.position for row in rows}
        # By checksum: what has taken the place of a stored value, or None if that is unknown.
        self._values: dict[int | None, Tensor | None] = {}
        self._seen = {row.checksum for row in rows if row.role == "parameter"}
        self._weights = set(self._seen)
        self._weight_storages: set[int] = set()
        self._noise = Noise(guide.sample or 0, lambda t: storage_id(t) in self._weight_storages)
        # A write through a slice changes its base unseen, until the module that did it ends.
        self._slices: set[int | None] = set()
        self._writer: StoredOp | None = None
        self._is_written = False
        self._noise_of = functools.cache(self._find_noise)

    def run(self) -> None:
        for row in self._trained:
            self._meet(row, measures=False)
        rows, done = self._round.tensors, 0
        for row in rows:
            op = row.op
            if op.kernel is not None and row.role == "output" and row.index == 0:
                self._run_kernel(op)
            if row.role != "parameter" and self._guide.knows(row):
                self._meet(row, measures=True)
            if op.kernel is None or row.role == "output":
                self._seen.add(row.checksum)
                self._is_written &= not (op is self._writer and row.role == "output")
                for earlier in rows[done : row.position + 1]:
                    if self._last_use[earlier.checksum] == earlier.position:
                        self._values.pop(earlier.checksum, None)
                done = row.position + 1

    def _meet(self, row: StoredTensor, measures: bool) -> None:
        # What no kernel made is the sum of a gradient's parts, or the work of unrecorded code.
        is_made = row.checksum in self._seen or (row.op.kernel is not None and row.role == "output")
        if not is_made and row.op.phase == "backward" and self._is_complete:
            self._guide.pass_over(row)  # Its parts go on, and are judged where they arrive.
        try:
            tensor: Tensor | None = self._value(row)
        except _Unknown:
            is_made, tensor = False, self._stored(row)
        if tensor is not None:
            forced = self._guide.meet(row, tensor, measures and is_made)
            if forced is not None:
                self._values[row.checksum] = forced
            elif not is_made:
                self._values.pop(row.checksum, None)
        self._seen.add(row.checksum)

    def _run_kernel(self, op: StoredOp) -> None:
        inputs = [row for row in op.tensors if row.role == "input"]
        results = [row for row in op.tensors if row.role == "output"]
        operator = operator_named(op.type or "")
        kernel = None if operator is None else kernel_of(operator)
        is_view = kernel is not None and kernel.is_view
        if inputs and (is_view or inputs[0].checksum == results[0].checksum):
            self._weights.update(r.checksum for r in results if inputs[0].checksum in self._weights)
            self._slices.update(r.checksum for r in results if r.checksum != inputs[0].checksum)

        self._noise.precision = None if is_view else self._noise_of(op)
        if not self._noise.precision and op.is_inner and all(map(self._is_as_stored, inputs)):
            for row in results:
                self._values.pop(row.checksum, None)
            return
        if kernel and kernel.writes and inputs and inputs[0].checksum in self._slices:
            self._writer, self._is_written = op.parent, True
        try:
            computed: list[Tensor | None] = [*self._compute(kernel, op, inputs)]
        except (_Unknown, RuntimeError, TypeError, ValueError, LookupError):
            if all(map(self._is_as_stored, inputs)) and op.is_inner:
                return
            computed = []
        for row in results:
            tensor = computed[row.index] if row.index < len(computed) else None
            fits = tensor is not None and tensor.numel() == math.prod(row.shape or ())
            if row.checksum is not None:
                self._values[row.checksum] = tensor if fits else None

    def _compute(
        self, kernel: Kernel | None, op: StoredOp, inputs: list[StoredTensor]
    ) -> list[Tensor]:
        # Only ATen's are known to do nothing but compute, and a run may come from anyone.
        if kernel is None or not kernel.name.startswith("aten.") or kernel.name == "aten.from_file":
            raise _Unknown
        # Attention is tagged as random for the sake of its dropout.
        is_random = torch.Tag.nondeterministic_seeded in kernel.operator.tags
        if is_random and (
            "attention" not in kernel.name or scalars_in(op.arguments).get("dropout_p")
        ):
            raise _Unknown
        arguments = {
            name: _widened(name, value)
            for name, value in stored_arguments(op, inputs, self._operand).items()
        }
        for name in kernel.writes:
            if isinstance(arguments.get(name), Tensor):
                arguments[name] = arguments[name].clone()
        result = self._noise.run(kernel, (), arguments)
        self._weight_storages.clear()
        parts = list(result) if isinstance(result, tuple | list) else [result]
        if (
            "scaled_dot" in kernel.name
            and self._noise.precision
            and self._guide.spells_out_attention
        ):
            parts[0] = self._attend_step_by_step(kernel, arguments)
        return [part for part in parts if isinstance(part, Tensor)]

    def _attend_step_by_step(self, kernel: Kernel, given: dict[str, Any]) -> Tensor:
        if kernel.name.endswith("backward"):
            raise _Unknown
        push_mode(self._noise)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return scaled_dot_product_attention(
                    given["query"],
                    given["key"],
                    given["value"],
                    attn_mask=given.get("attn_mask", given.get("attn_bias")),
                    is_causal=given.get("is_causal", False),
                    scale=given.get("scale"),
                    enable_gqa=True,
                )
        finally:
            pop_mode()

    def _operand(self, row: StoredTensor) -> Tensor:
        if row.note is not None and row.payload is None:  # Uninitialised memory, to be filled.
            return torch.zeros(row.shape or (), dtype=_wide_dtype(row))
        tensor = self._value(row)
        if row.checksum in self._weights:
            self._weight_storages.add(storage_id(tensor))
        return tensor

    def _is_as_stored(self, row: StoredTensor) -> bool:
        is_doubtful = self._is_written or not self._is_complete
        return row.checksum not in self._values and not (
            is_doubtful and row.checksum not in self._seen
        )

    def _value(self, row: StoredTensor) -> Tensor:
        tensor = self._stored(row) if self._is_as_stored(row) else self._values.get(row.checksum)
        if tensor is None:
            raise _Unknown
        return tensor.reshape(row.shape or ()).to(_wide_dtype(row)).contiguous()

    def _stored(self, row: StoredTensor) -> Tensor | None:
        if 0 in (row.shape or ()):
            return torch.empty(row.shape or (), dtype=_wide_dtype(row))
        values = self._reference.values(row)
        return None if values is None else as_tensor(values, row).to(_wide_dtype(row))

    def _find_noise(self, op: StoredOp) -> Precision | None:
        if op.phase == "backward" and op.is_inner:
            return None if self._guide.sample is None else self._working
        around = self._noise_of(op.parent) if op.parent else None
        return around if op.is_inner else self._guide.noise_in(op, op.path, around)


def _wide_dtype(row: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, row.dtype)
    return (
        torch.float64
        if dtype.is_floating_point
        else torch.complex128
        if dtype.is_complex
        else dtype
    )


def _widened(name: str, value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if name == "device" and value is not None else value
