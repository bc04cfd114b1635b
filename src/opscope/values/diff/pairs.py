"""A tensor of the reference beside its counterpart in the candidate, and all that is learnt."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from opscope.values.diff.metrics import Metrics
from opscope.values.diff.rows import Shape, StoredOp, StoredRound, StoredTensor
from opscope.values.diff.side import Array, Side

Index = tuple[Any, ...]
# "open" is a difference that the data can neither explain nor blame.
Status = Literal["same", "rounding", "inherited", "open", "fault", "unjudged"]


class Placement(NamedTuple):
    """Which elements correspond, where it is not all of them."""

    reference: Index = (...,)
    candidate: Index = (...,)
    # Other ranks' rows, for a tensor that exists only as the sum of its parts.
    addends: tuple[StoredTensor, ...] = ()
    scale: float = 1.0
    # Padding is left out of the comparison, though it lies in the same place on both sides.
    same_layout: bool = False
    # How far each token has moved along its row, if padding has moved any.
    shift: Array | None = None


@dataclass(eq=False, slots=True)
class Pair:
    reference: StoredTensor
    candidate: StoredTensor
    # The reference's op whose own code made the tensor, or None if the model's caller did.
    maker: StoredOp | None
    # The nearest op around the tensor's own that has a counterpart.
    around: StoredOp | None = None
    # It is there for the table; the module around it is what gets judged.
    is_inner: bool = False
    placement: Placement | None = None

    # Errors are relative, in the L2 norm.
    error: float | None = None
    metrics: Metrics | None = None
    # Only statistics without a sketch were there, so the error is at least this.
    is_lower_bound: bool = False
    # Masked values are so large that its statistics show nothing of the others.
    is_drowned: bool = False
    # A parameter that has changed since the reference's first round.
    is_trained: bool = False
    # In how many rounds it had, if that is why it differs.
    updates: int = 0
    # Noise alone takes two trainings apart in time, and may have done so.
    may_be_drift: bool = False
    # Positions that differ just as the padding does.
    is_shifted: bool = False
    # A result that is further off than noise gets, though no op on the way was.
    is_unexplained: bool = False
    inherited: float = 0.0
    own_error: float | None = None
    # The factor that turns the rerun's result into the candidate's, if one does.
    own_scale: float | None = None
    bound: float | None = None
    # What is wrong with a quantised weight, which its total error need not show.
    flaw: str | None = None
    status: Status = "unjudged"

    @property
    def shape(self) -> Shape:
        return self.reference.shape or ()

    @property
    def is_alike(self) -> bool:
        """A mask of numbers and a mask of booleans are not, and cannot be compared."""
        return self.reference.is_float == self.candidate.is_float

    @property
    def is_result(self) -> bool:
        """Whether it is something that the model returned."""
        op = self.reference.op
        is_returned = op.parent is None and op.phase == "forward" and not self.is_inner
        return is_returned and self.reference.role == "output"

    def cut(self, whole: Array) -> Array:
        """Take the compared elements from values that are laid out as the reference's."""
        return whole if self.placement is None else whole[self.placement.reference]

    def candidate_values(self, side: Side) -> Array | None:
        values, placement = side.values(self.candidate), self.placement
        if values is None or placement is None:
            return None if values is None else values.reshape(self.shape)
        for row in placement.addends:
            if (addend := side.values(row)) is None:
                return None
            values = values.astype("f8") + addend
        part: Array = values[placement.candidate]
        return part if placement.scale == 1 else part * placement.scale


@dataclass(eq=False)
class Match:
    """A round of the reference, with the candidate's rounds that cover it."""

    reference: StoredRound
    candidates: list[StoredRound]
    # In the order in which they were computed.
    pairs: list[Pair] = field(default_factory=list)
    # Those whose shapes could not be reconciled.
    misfits: list[Pair] = field(default_factory=list)
    # For each of the candidate's rounds, its counterparts of the reference's ops.
    counterparts: list[dict[StoredOp, StoredOp]] = field(default_factory=list)
    # Rows of matched ops that only one side has.
    reference_only: list[StoredTensor] = field(default_factory=list)
    candidate_only: list[StoredTensor] = field(default_factory=list)
    # Both rounds have just the ops and rows of the ones before them.
    is_repeat: bool = False
    aligns_tokens: bool = False
    # Padded positions count in some errors, since only statistics were there.
    has_hidden_padding: bool = False

    def round_of(self, row: StoredTensor) -> StoredRound:
        """Return the round, of those of the candidate, that a row is from."""
        return next(r for r in self.candidates if (r.number, r.rank) == (row.op.round, row.op.rank))

    def counterparts_near(self, row: StoredTensor) -> dict[StoredOp, StoredOp]:
        return self.counterparts[self.candidates.index(self.round_of(row))]
