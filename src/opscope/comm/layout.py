"""How ranks are arranged: tensor, context, data and pipeline parallel, fastest first."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from opscope.errors import InputError
from opscope.store.events import MAX_RANKS, members_text


class Group(NamedTuple):
    name: str
    members: str
    size: int
    position: int  # of the rank that asked


@dataclass(frozen=True)
class Layout:
    world_size: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    expert_tp: int | None = None  # None for `tp`

    def __post_init__(self) -> None:
        if self.world_size > MAX_RANKS:
            raise InputError(f"world_size={self.world_size} is too large; give up to {MAX_RANKS}")
        self._check_divides(tp=self.tp, cp=self.cp, pp=self.pp)
        expert_tp = {"tp": self.tp} if self.expert_tp is None else {"expert_tp": self.expert_tp}
        self._check_divides(**expert_tp, ep=self.ep, pp=self.pp)
        if self.virtual_stages > 1 and self.pp == 1:
            raise InputError(
                f"virtual_stages={self.virtual_stages} needs a pipeline, but pp=1; "
                "raise --pipeline_model_parallel, or leave --virtual-stages out"
            )

    def _check_divides(self, **sizes: int) -> None:
        product = math.prod(sizes.values())
        if self.world_size % product:
            factors = " * ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
            raise InputError(
                f"{factors} does not divide world_size={self.world_size}; "
                f"make --world_size a multiple of {product}, or change the layout"
            )

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def etp(self) -> int:
        """How many ranks share one expert's matrices."""
        return self.expert_tp or self.tp

    @property
    def expert_dp(self) -> int:
        return self.world_size // (self.etp * self.ep * self.pp)

    @property
    def stage_size(self) -> int:
        return self.world_size // self.pp

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_size

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.world_size:
            raise InputError(
                f"rank={rank} is not in a world of world_size={self.world_size}; "
                f"choose one from 0 to {self.world_size - 1}"
            )

    def group(self, axis: str, rank: int) -> Group:
        """The ranks that differ from `rank` along one axis, under the name that events carry."""
        tp, cp, etp, ep = self.tp, self.cp, self.etp, self.ep
        name, stride, size = {
            "tp": ("tp", 1, tp),
            "cp": ("cp", tp, cp),
            "dp": ("dp", tp * cp, self.dp),
            # Ranks that split a sequence hold the same weights, so they reduce gradients too.
            "dp_cp": ("dp", tp, cp * self.dp),
            "pp": ("pp", self.stage_size, self.pp),
            "embedding": ("embedding", max(1, self.world_size - self.stage_size), min(2, self.pp)),
            "expert_tp": ("tp", 1, etp),
            "ep": ("ep", etp, ep),
            "tp_ep": ("ep" if ep > 1 else "tp", 1, etp * ep),
            "tp_cp": ("cp" if cp > 1 else "tp", 1, tp * cp),
            "expert_dp": ("expert_dp", etp * ep, self.expert_dp),
            "world": ("world", 1, self.world_size),
        }[axis]
        position = rank // stride % size
        first = rank - position * stride
        return Group(
            name, members_text(range(first, first + size * stride, stride)), size, position
        )

    def model_group(self, rank: int, width: int) -> Group:
        """The ranks that hold one copy of the model between them: `width` in each stage."""
        if self.pp == 1 or width == 1:
            axis = "pp" if width == 1 else "tp" if width == self.tp else "tp_ep"
            return self.group(axis, rank)
        first = rank % self.stage_size // width * width
        starts = range(first, self.world_size, self.stage_size)
        ranks = [start + offset for start in starts for offset in range(width)]
        return Group("world", members_text(ranks), len(ranks), ranks.index(rank))
