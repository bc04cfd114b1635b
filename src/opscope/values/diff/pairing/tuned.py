"""What a tuned model lacks, or holds elsewhere, by design."""

from opscope.ops.quantised import ABSORBED
from opscope.values.diff.pairing.align import full_name
from opscope.values.diff.pairing.paths import Paths
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.rows import StoredTensor
from opscope.values.diff.side import Side


class TunedModules:
    def __init__(self, reference: Side, candidate: Side, paths: Paths) -> None:
        self._absorbed = [
            {path for path, unit in side.units.items() if unit.hidden_format == ABSORBED}
            for side in (reference, candidate)
        ]
        units = candidate.units.values()
        self._packed = {paths.in_reference(unit.path) for unit in units if unit.hidden_format}

    def excuse(self, match: Match, pairs: list[Pair]) -> list[Pair]:
        """Return the pairs that can be compared, and forget the weights that were packed."""
        if self._packed:
            match.reference_only[:] = [r for r in match.reference_only if not self._is_packed(r)]
            # An empty parameter stands in for them, to tell the dtype.
            match.candidate_only[:] = [r for r in match.candidate_only if not _is_stand_in(r)]
        if not any(self._absorbed):
            return pairs
        ours = _premature(match.reference.tensors, self._absorbed[0])
        theirs = set().union(*(_premature(r.tensors, self._absorbed[1]) for r in match.candidates))
        unlike = {p for p in pairs if (p.reference in ours) != (p.candidate in theirs)}
        match.reference_only += [p.reference for p in pairs if p in unlike and not p.is_inner]
        return [pair for pair in pairs if pair not in unlike]

    def _is_packed(self, row: StoredTensor) -> bool:
        return row.role == "parameter" and full_name(row).rpartition(".")[0] in self._packed


def _is_stand_in(row: StoredTensor) -> bool:
    return row.role == "parameter" and row.shape == (0,)


def _premature(rows: list[StoredTensor], absorbed: set[str]) -> set[StoredTensor]:
    """A convolution may do the work of the BatchNorm and the ReLU after it, which then do none.

    Return the rows that so hold a result before the module that is meant to make it has run.
    """
    given = (row for row in rows if row.role == "input" and row.op.path in absorbed)
    last_given_at = {row.checksum: row.position for row in given}
    return {row for row in rows if row.position <= last_given_at.get(row.checksum, -1)}
