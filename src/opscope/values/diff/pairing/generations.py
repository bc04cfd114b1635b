"""Groups rounds into generations, and finds each sequence among the other run's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from opscope.values.diff.pairing.tokens import DECODER, MAIN, Streams, read_streams, token_rows
from opscope.values.diff.rows import StoredRound
from opscope.values.diff.side import Side


@dataclass
class Generation:
    """A prompt's round and the decoding steps after it."""

    rounds: list[tuple[list[StoredRound], Streams]]

    def sequences(self) -> list[tuple[int, ...]]:
        first = self.rounds[0][1]
        stream = first.get(MAIN) or first[DECODER]
        parts = [stream] if DECODER in first else [streams[MAIN] for _, streams in self.rounds]
        rows = range(len(stream.positions))
        return [tuple(itertools.chain(*(part.ids_of(row) for part in parts))) for row in rows]


def size_of(round: StoredRound) -> tuple[int, ...]:
    """Return the batch size and the length of the stream that grows."""
    rows = token_rows(round)
    tokens, _ = rows.get(DECODER) or rows.get(MAIN) or (None, None)
    return (tokens.shape or ())[:2] if tokens else ()


def generations_of(
    side: Side, rounds: list[list[StoredRound]], others: list[list[StoredRound]]
) -> list[Generation]:
    # A model that keeps its cache to itself shows no stage, but its pieces add up.
    sizes, whole = [size_of(ranks[0]) for ranks in rounds], size_of(others[0][0])
    is_pieces = (
        len(others) == 1
        and all(size[:1] == whole[:1] for size in sizes)
        and sum(size[1] for size in sizes) <= whole[1]
    )
    generations: list[Generation] = []
    for ranks, size in zip(rounds, sizes, strict=True):
        may_follow = bool(generations) and size[:1] == size_of(generations[-1].rounds[0][0][0])[:1]
        continues = may_follow and (ranks[0].is_decode or is_pieces)
        streams = read_streams(side, ranks[0], generations[-1].rounds[-1][1] if continues else None)
        if streams is None:
            return []
        if continues or (may_follow and _reuses_encoding(ranks[0])):
            generations[-1].rounds.append((ranks, streams))
        elif streams:
            generations.append(Generation([(ranks, streams)]))
    return generations


def _reuses_encoding(round: StoredRound) -> bool:
    """With no cache, a decoder starts again at each step, but on the prompt that was encoded."""
    rows = token_rows(round)
    tokens, mask = rows.get(MAIN, (None, None))
    return DECODER in rows and tokens is mask


def match_sequences(
    ours: list[Generation], theirs: list[Generation]
) -> Iterator[dict[int, dict[int, int]]]:
    """For each generation, yield its batch rows' counterparts, grouped by their generation."""
    others = [
        (nth, row, ids) for nth, g in enumerate(theirs) for row, ids in enumerate(g.sequences())
    ]
    sequences = [generation.sequences() for generation in ours]
    in_order = len(others) == sum(map(len, sequences)) and len(ours) == len(theirs)
    position = 0
    for batch in sequences:
        found: dict[int, dict[int, int]] = {}
        for row, ids in enumerate(batch):
            # One must begin with the other. Among those the longest wins, and then the nearest.
            shared = [
                (len(ids) == len(other), length, -abs(at - position), at)
                for at, (*_, other) in enumerate(others)
                if (length := min(len(ids), len(other))) and ids[:length] == other[:length]
            ]
            at = max(shared)[-1] if shared and not in_order else position
            is_spare = not shared and bool(ids) and len(others) < sum(map(len, sequences))
            if at < len(others) and not is_spare:
                found.setdefault(others[at][0], {})[row] = others[at][1]
            position += 1
        # With nothing in common, the first sequences will show that the inputs differ.
        yield found or ({0: {0: 0}} if len(ours) == 1 else {})
