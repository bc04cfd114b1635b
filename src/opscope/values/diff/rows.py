"""A run's ops, tensors and rounds, as objects."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from opscope.ops.identity import OpId, Phase

Shape = tuple[int, ...]

_GRADIENTS = {"input": "gradient of output", "output": "gradient of input"}
_GRADIENTS |= {"parameter_grad": "gradient of", "parameter": "parameter"}


@dataclass(eq=False, slots=True)
class StoredOp:
    path: str
    kernel: str | None
    phase: Phase
    round: int
    call: int
    rank: int
    number: int
    parent_number: int | None
    type: str | None
    alias: str | None
    execution: int | None
    arguments: str | None
    source: str | None
    error: str | None
    parent: "StoredOp | None" = None
    # For a module's backward: the call that it differentiates.
    forward: "StoredOp | None" = None
    # A kernel whose module is recorded too, or a recomputation. The module answers for it.
    is_inner: bool = False
    tensors: "list[StoredTensor]" = field(default_factory=list)

    @property
    def id(self) -> OpId:
        return OpId(self.path, self.kernel, self.phase, self.round, self.call, self.rank)


@dataclass(eq=False, slots=True)
class StoredTensor:
    op: StoredOp  # its number, until the round is linked
    role: str
    index: int
    name: str | None
    argument: str | None
    dtype: str
    shape: Shape | None
    device: str | None
    note: str | None
    min: float | None
    max: float | None
    mean: float | None
    l2_norm: float | None
    nan_count: int | None
    inf_count: int | None
    neg_inf_count: int | None
    checksum: int | None
    sketch_bytes: bytes | None
    payload: int | None
    view: Shape | None
    position: int = 0  # in the order of its round's events

    @property
    def sketch(self) -> NDArray[np.float64] | None:
        return None if self.sketch_bytes is None else np.frombuffer(self.sketch_bytes)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def strays(self) -> tuple[bool, bool]:
        """Whether it has NaN, and whether +Inf. A -inf may be a mask."""
        return bool(self.nan_count), (self.inf_count or 0) > (self.neg_inf_count or 0)

    @property
    def label(self) -> str:
        key = self.name or self.argument
        is_named = key and not key.isdecimal() and key not in ("input", "output")
        role = _GRADIENTS[self.role] if self.op.phase == "backward" else self.role
        return f"{role} {key if is_named else self.index}"


@dataclass(eq=False, slots=True)
class StoredRound:
    number: int
    rank: int
    is_decode: bool
    settings: str | None
    ops: list[StoredOp]
    tensors: list[StoredTensor]

    def release(self) -> None:
        """Cut the cycles between ops and rows, so that both are freed at once."""
        for op in self.ops:
            op.tensors = []

    def outermost(self) -> list[StoredOp]:
        """List the forward ops that no recorded op is around: usually just the root."""
        return [o for o in self.ops if not o.parent and o.phase == "forward" and not o.is_inner]
