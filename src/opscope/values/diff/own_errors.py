"""Decides whether own errors can be found, and how: by rerunning a model, or stored kernels."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from opscope.errors import InputError
from opscope.messages import gist
from opscope.values.diff.llama_cpp import has_llama_cpp
from opscope.values.diff.pairs import Match
from opscope.values.diff.precision import Declared
from opscope.values.diff.rows import StoredRound
from opscope.values.diff.side import Side

if TYPE_CHECKING:
    from opscope.values.diff.rerun.guide import Guide


class Replay(Protocol):
    takes_all_rounds: bool

    def rerun(self, guide: "Guide", reference: Side, candidate: Side) -> None: ...


class OwnErrors:
    def __init__(
        self,
        sides: tuple[Side, Side],
        declared: Declared,
        replay: Replay | None,
        notice: Callable[[str], None],
    ) -> None:
        self._reference, self._candidate = sides
        self._declared, self._replay, self._notice = declared, replay, notice
        # What was rerun to good effect: the "model", or the stored "kernels".
        self.rerun: str | None = None
        self.candidate_has_values = False

    def episodes(self, matches: Iterable[Match]) -> Iterator[list[Match]]:
        """Group the rounds that a model must rerun together: a prompt and its decoding steps."""
        if self._replay is None:
            yield from ([match] for match in matches)
            return
        episode: list[Match] = []
        for match in matches:
            continues = self._replay.takes_all_rounds or match.reference.is_decode
            if episode and not (continues and episode[0].reference.rank == match.reference.rank):
                yield episode
                episode = []
            episode.append(match)
        if episode:
            yield episode

    def find(self, episode: list[Match], announce: Callable[[str], None]) -> None:
        pairs = [pair for match in episode for pair in match.pairs if not pair.is_inner]
        if not any(pair.error for pair in pairs):
            return
        if any(p.candidate.payload is not None and p.candidate.is_float for p in pairs):
            self.candidate_has_values = True
            if replay := self._replay or _kernel_replay(episode[0].reference):
                self._settle(episode, replay, announce, by_totals=False)
        elif self._replay and has_llama_cpp(self._candidate):
            # Its statistics come with its tokens and its formats, which is enough to go on.
            self._settle(episode, self._replay, announce, by_totals=True)
            if not any(pair.status == "fault" for pair in pairs):
                self._notice(
                    "the candidate holds no values, so a fault that is smaller than all the "
                    "rounding before it can hide; record it with --task tensor to judge each op "
                    "alone"
                )
        elif self._replay:
            self._notice("the candidate holds no values, so there was nothing to rerun on")
        if any(pair.own_error is not None and pair.reference.name is None for pair in pairs):
            self.rerun = "model" if self._replay else "kernels"

    def _settle(
        self, episode: list[Match], replay: Replay, announce: Callable[[str], None], by_totals: bool
    ) -> None:
        from opscope.values.diff.rerun.guide import Guide

        def rerun(guide: Guide) -> None:
            announce("Rerunning" if guide.sample is None else "Rerunning with noise")
            replay.rerun(guide, self._reference, self._candidate)

        guide = Guide(episode, self._candidate, self._declared)
        try:
            (guide.settle_totals if by_totals else guide.settle)(rerun)
        except InputError:
            raise
        except Exception as error:  # It is the user's code, on values that a fault has made.
            self._notice(f"the reference could not be rerun: {gist(error)}")


def _kernel_replay(round: StoredRound) -> Replay | None:
    stored = (row for row in round.tensors if row.payload is not None)
    if not any((row.op.type or "").startswith("aten.") for row in stored):
        return None
    from opscope.values.diff.rerun.kernel_replay import KernelReplay

    return KernelReplay()
