"""What a diff found, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opscope.values.diff.pairs import Status

Verdict = Literal["identical", "rounding", "fault", "differs"]


@dataclass(frozen=True)
class Finding:
    """The first op at fault or, where the data cannot tell, the likeliest."""

    name: str
    path: str
    candidate_path: str | None
    type: str | None
    kernel: str | None
    phase: str
    round: int
    call: int
    rank: int
    source: str | None
    tensor: str | None
    error: float | None
    inherited_error: float | None
    own_error: float | None
    bound: float | None
    cause: str | None
    cause_kind: str | None


@dataclass(frozen=True)
class Row:
    """A compared tensor, under the op whose code made it. docs/diff.md explains the columns."""

    name: str
    path: str
    kernel: str | None
    phase: str
    round: int
    call: int
    rank: int
    tensor: str
    status: Status
    error: float
    inherited_error: float | None
    own_error: float | None
    bound: float | None
    cosine: float | None
    euclidean_distance: float | None
    max_absolute_error: float | None
    max_relative_error: float | None
    within_0_001: float | None
    within_0_005: float | None
    reference_dtype: str
    candidate_dtype: str
    reference_min: float | None
    candidate_min: float | None
    reference_max: float | None
    candidate_max: float | None
    reference_mean: float | None
    candidate_mean: float | None
    reference_l2_norm: float | None
    candidate_l2_norm: float | None


@dataclass(frozen=True)
class Module:
    """One of the reference's, as its model tree has it."""

    path: str
    type: str
    level: str


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    finding: Finding | None
    # How own errors were found: by rerunning the "model", or the stored "kernels".
    rerun: str | None
    # The coarsest format that either side computes in.
    precision: str
    candidate_has_values: bool
    compared: int
    differing: int
    # The largest error in what the model returned, in any round and in each of the candidate's.
    output_error: float | None
    output_errors: dict[int, float]
    rows: Sequence[Row]
    # Those that were compared, in the order in which they ran.
    modules: list[Module]
    # What has no counterpart, by the side that has it.
    unmatched: dict[str, list[str]]
    notices: list[str]
    # The last round that a recording needs, to settle a verdict of "differs".
    unsettled_round: int | None

    def in_doubt(self, why: str) -> "Outcome":
        """A fault stands, but nothing is cleared."""
        verdict: Verdict = "fault" if self.verdict == "fault" else "differs"
        return replace(self, verdict=verdict, notices=[why, *self.notices])
