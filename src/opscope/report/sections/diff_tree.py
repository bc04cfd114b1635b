"""A diff's ranked tensors, put back under their ops and in the model's order."""

from dataclasses import dataclass

from opscope.report.sections.places import Branch, Place, branches
from opscope.values.diff.outcome import Finding, Outcome, Row


@dataclass(frozen=True)
class Op:
    branch: Branch
    type: str
    is_container: bool
    rows: list[Row]  # the most suspect first
    worst: Row | Finding
    status: str

    @property
    def is_finding(self) -> bool:
        return isinstance(self.worst, Finding)


def place_of(found: Row | Finding) -> Place:
    # A finding may also name the kernel within a module that is at fault.
    return Place(found.path, found.kernel if "/" in found.name else None, found.phase)


def ops_of(outcome: Outcome) -> list[Op]:
    rows: dict[Place, list[Row]] = {}
    for row in outcome.rows:
        rows.setdefault(place_of(row), []).append(row)
    blamed = place_of(outcome.finding) if outcome.finding else None
    if blamed is not None:
        rows.setdefault(blamed, [])
    order = {module.path: position for position, module in enumerate(outcome.modules)}
    types = {Place(module.path): module.type for module in outcome.modules}
    containers = {module.path for module in outcome.modules if module.level == "container"}

    def position(place: Place) -> tuple[int, bool, bool]:
        return order.get(place.path, len(order)), place.phase != "forward", bool(place.kernel)

    ops = []
    for branch in branches(sorted(rows, key=position), containers):
        place, own = branch.place, rows[branch.place]
        worst: Row | Finding
        if place == blamed and outcome.finding:
            worst, status = (
                outcome.finding,
                "culprit" if outcome.verdict == "fault" else "likeliest",
            )
        else:
            worst, status = own[0], own[0].status
        ops.append(Op(branch, types.get(place, ""), place.path in containers, own, worst, status))
    return ops
