"""What a tuning found, as plain data. It is saved in tuning.json."""

from dataclasses import dataclass

from opscope.ops.choice import Choice
from opscope.tuning.evidence import Evidence, Measured
from opscope.tuning.goal import Goal


@dataclass(frozen=True)
class TunedOp:
    path: str
    kind: str
    choice: Choice
    parameters: int
    backend: str
    # Why it is in FP32, if it is.
    reason: str | None = None
    # These are measured on the op alone, and are None if a plan was given.
    error: float | None = None
    time_ns: float | None = None
    fp32_time_ns: float | None = None


@dataclass(frozen=True)
class TrialSummary:
    ops: dict[str, int]  # by precision
    predicted_time_ns: float | None  # on one thread
    measured: Measured
    passed: bool
    # Whether it passed on the search's rows, but not with the held-out ones.
    was_rejected: bool
    seconds: float
    is_chosen: bool = False


@dataclass(frozen=True)
class SoFar:
    """What an unfinished search has found. It is saved in search.json."""

    metric: str
    goal: Goal
    trials: list[TrialSummary]


@dataclass(frozen=True)
class Block:
    path: str
    fused: bool
    reason: str | None


@dataclass(frozen=True)
class Speed:
    workload: str
    threads: int
    before_ns: float
    after_ns: float
    # On a busy machine these are CPU times on one thread.
    was_busy: bool

    @property
    def speed_up(self) -> float:
        return self.before_ns / self.after_ns


@dataclass(frozen=True)
class Share:
    """A row of the op table, for one run of the workload."""

    name: str
    self_ns: float
    share: float
    calls: float


@dataclass(frozen=True)
class KindChange:
    kind: str
    before_ns: float
    after_ns: float


@dataclass(frozen=True)
class OpTable:
    before: list[Share]
    after: list[Share]
    kinds: list[KindChange]


@dataclass(frozen=True)
class Outcome:
    name: str
    data: str
    metric: str
    goal: Goal
    met_goal: bool
    evidence: Evidence
    speed: Speed
    fp32_bytes: int
    tuned_bytes: int
    ops: list[TunedOp]
    skipped: dict[str, str]
    blocks: list[Block]
    trials: list[TrialSummary]
    resumed_trials: int
    stopped_by: str | None
    seconds: float
    notes: list[str]
    op_table: OpTable | None = None
