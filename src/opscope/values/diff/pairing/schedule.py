"""Decides which of the candidate's rounds and ranks go against each round of the reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opscope.messages import counted
from opscope.values.diff.llama_cpp import has_llama_cpp
from opscope.values.diff.pairing.generations import (
    Generation,
    generations_of,
    match_sequences,
    size_of,
)
from opscope.values.diff.pairing.overlap import Overlap
from opscope.values.diff.pairing.tokens import Streams, has_padding, read_streams, token_rows
from opscope.values.diff.reader import RawRound
from opscope.values.diff.rows import StoredRound
from opscope.values.diff.side import Side


@dataclass(frozen=True)
class Step:
    """One round of the candidate, on each rank that is compared with the same reference."""

    ranks: list[StoredRound]
    overlap: Overlap | None = None
    has_hidden_padding: bool = False


class _Alignment(NamedTuple):
    """Where a round's tokens were on each side, which the next decoding step goes on from."""

    ours: Streams
    theirs: Streams
    batch_rows: dict[int, int]


class Schedule:
    def __init__(self, reference: Side, candidate: Side, notice: Callable[[str], None]) -> None:
        self._reference, self._candidate, self._notice = reference, candidate, notice
        # The candidate's last round that can still change the answer.
        self.last_round = math.inf
        # It is offered each pair of single rounds first, and says whether it has dealt with them.
        self.skim: Callable[[RawRound, RawRound], bool] = lambda ours, theirs: False
        self._aligned: _Alignment | None = None

    def __iter__(self) -> Iterator[tuple[StoredRound, list[Step]]]:
        ours, theirs = list(self._reference.readers), list(self._candidate.readers)
        if len(ours) == 1:
            yield from self._of_ranks(ours[0], theirs)
            return
        for side, ranks, others in (
            (self._reference, ours, theirs),
            (self._candidate, theirs, ours),
        ):
            if alone := [rank for rank in ranks if rank not in others]:
                self._notice(f"only the {side.role} has rank {_listed(alone)}")
        for rank in ours:
            if rank in theirs:
                yield from self._of_ranks(rank, [rank])

    def _of_ranks(self, rank: int, ranks: list[int]) -> Iterator[tuple[StoredRound, list[Step]]]:
        reader = self._reference.readers[rank]
        readers = [self._candidate.readers[other] for other in ranks]
        numbers = sorted(reader.row_counts)
        others = sorted({number for each in readers for number in each.row_counts})
        if not others:
            return
        ours = ([reader.take(number)] for number in numbers)
        theirs = ([r.take(number) for r in readers if number in r.row_counts] for number in others)

        # llama.cpp cuts a prompt up as it likes, and its last layer keeps only some of the tokens.
        is_cut_up = has_llama_cpp(self._reference, self._candidate)
        is_one_cached = bool(reader.decoding) != bool(readers[0].decoding)
        if len(numbers) != len(others) or is_one_cached or is_cut_up:
            first, other_first = next(ours), next(theirs)
            ours = (rounds for rounds in itertools.chain([first], ours))
            theirs = (rounds for rounds in itertools.chain([other_first], theirs))
            sizes = size_of(first[0].build()), size_of(other_first[0].build())
            is_cut_short = not is_one_cached or min(len(numbers), len(others)) == 1
            if all(sizes) and (is_cut_up or not (sizes[0] == sizes[1] and is_cut_short)):
                yield from self._by_tokens(list(map(_built, ours)), list(map(_built, theirs)))
                return

        if not set(numbers) & set(others):
            self._notice(
                f"the runs have no round in common, so the reference's round {numbers[0]} is "
                f"compared with the candidate's round {others[0]}, and so on"
            )
            numbers, others = list(range(len(numbers))), list(range(len(others)))
        common = set(numbers) & set(others)
        for side, present in ((self._reference, numbers), (self._candidate, others)):
            if alone := [number for number in present if number not in common]:
                self._notice(f"only the {side.role} has round {_listed(alone)}")
        wanted = [[number in common for number in present] for present in (numbers, others)]
        for (round,), rounds in zip(*map(itertools.compress, (ours, theirs), wanted), strict=False):
            if rounds[0].number > self.last_round:
                self._notice(f"the rounds after round {self.last_round} were not compared")
                return
            if len(rounds) > 1 or not self.skim(round, rounds[0]):
                built = round.build()
                yield built, [self._step(built, _built(rounds))]

    def _step(self, round: StoredRound, ranks: list[StoredRound]) -> Step:
        before, self._aligned = self._continued(round, ranks[0]), None
        rows = token_rows(round), token_rows(ranks[0])
        if not rows[0].keys() & rows[1].keys():
            return Step(ranks)
        shapes = [{name: tokens.shape for name, (tokens, _) in side.items()} for side in rows]
        is_padded = any(has_padding(mask) for side in rows for _, mask in side.values())
        if shapes[0] == shapes[1] and not is_padded:
            return Step(ranks)
        ours = read_streams(self._reference, round, before.ours if before else None)
        theirs = read_streams(self._candidate, ranks[0], before.theirs if before else None)
        if ours is None or theirs is None:
            return Step(ranks, has_hidden_padding=True)
        # Masks that keep different numbers of tokens are different inputs, not different padding.
        common = ours.keys() & theirs.keys()
        if shapes[0] == shapes[1] and any(
            (ours[n].lengths() != theirs[n].lengths()).any() for n in common
        ):
            return Step(ranks)
        generations = Generation([([round], ours)]), Generation([(ranks, theirs)])
        if len(ranks) > 1 and len(generations[0].sequences()) != len(generations[1].sequences()):
            return Step(ranks)  # Each rank has a share of the batch.
        # A decoding step's one token says little about which sequence it belongs to.
        if before is None:
            batch_rows = next(match_sequences([generations[0]], [generations[1]]))[0]
        else:
            batch_rows = before.batch_rows
        overlap = Overlap(ours, theirs, batch_rows)
        if not overlap.count:
            return Step(ranks)
        self._aligned = _Alignment(ours, theirs, batch_rows)
        return Step(ranks, overlap)

    def _continued(self, ours: StoredRound, theirs: StoredRound) -> _Alignment | None:
        """Return the last alignment, if both rounds decode its batches further."""
        last = self._aligned
        if last is None or not (ours.is_decode and theirs.is_decode):
            return None
        is_same_batch = all(
            size_of(round)[:1] == stream.positions.shape[:1]
            for round, streams in ((ours, last.ours), (theirs, last.theirs))
            for stream in streams.values()
        )
        return last if is_same_batch else None

    def _by_tokens(
        self, ours: list[list[StoredRound]], theirs: list[list[StoredRound]]
    ) -> Iterator[tuple[StoredRound, list[Step]]]:
        generations = generations_of(self._reference, ours, theirs)
        others = generations_of(self._candidate, theirs, ours)
        if not generations or not others:
            self._notice("padded batches can be aligned by token only if their values are stored")
            return
        used: set[int] = set()
        for generation, found in zip(
            generations, match_sequences(generations, others), strict=True
        ):
            for (round,), streams in generation.rounds:
                steps = [
                    Step(ranks, overlap)
                    for nth, rows in found.items()
                    for ranks, other in others[nth].rounds
                    if streams.keys() & other.keys()
                    and (overlap := Overlap(streams, other, rows)).count
                ]
                used.update(step.ranks[0].number for step in steps)
                if steps:
                    yield round, steps
                else:
                    self._notice(f"only the reference has the tokens of its round {round.number}")
        self._notice(
            f"{counted(len(ours), 'round')} of the reference and {len(theirs)} of the candidate "
            "were aligned token by token"
        )
        if alone := [ranks[0].number for ranks in theirs if ranks[0].number not in used]:
            self._notice(f"only the candidate has the tokens of its round {_listed(alone)}")


def _built(rounds: list[RawRound]) -> list[StoredRound]:
    return [round.build() for round in rounds]


def _listed(numbers: Sequence[int]) -> str:
    if len(numbers) > 4:
        return f"{numbers[0]}, {numbers[1]} and {len(numbers) - 2} more"
    return ", ".join(map(str, numbers))
