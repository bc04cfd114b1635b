"""What a reader must know beside the verdict, and what takes a clean verdict back."""

from collections.abc import Iterator
from dataclasses import replace

from opscope.errors import InputError, closest
from opscope.messages import counted
from opscope.ops.identity import path_name
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.pairs import Match, Pair
from opscope.values.diff.side import Side
from opscope.values.diff.tally import Tally


class Caveats:
    def __init__(self, sides: tuple[Side, Side], is_filtered: bool) -> None:
        """`is_filtered` says that `only` or `ignore` was given."""
        self._reference, self._candidate = sides
        self._is_filtered = is_filtered
        self._notices: dict[str, None] = {}
        self._misfit: str | None = None

    def notice(self, text: str) -> None:
        self._notices[text] = None

    def note_what_was_not_judged(self, match: Match, chosen: list[Pair]) -> None:
        if self._is_filtered:
            wanted = set(chosen)
            faults = (p for p in match.pairs if p.status == "fault" and p not in wanted)
            if pair := next(faults, None):
                name = path_name((pair.maker or pair.reference.op).path)
                self.notice(f"{name} would be at fault, but only or ignore leaves it out")
        # Whoever saved a tensor by name meant it to be compared.
        for pair in match.misfits[:1] if not match.aligns_tokens else ():
            if not (pair.reference.op.type and pair.candidate.op.type):
                ours, theirs = list(pair.shape), list(pair.candidate.shape or ())
                name = path_name(pair.reference.op.path)
                self._misfit = self._misfit or f"{name} is {theirs} in the candidate, not {ours}"

    def added_to(self, outcome: Outcome, tally: Tally) -> Outcome:
        notices = [*self._notices, *_of_the_method(outcome, tally)]
        notices += [*_of_the_run(self._reference), *_of_the_run(self._candidate)]
        outcome = replace(outcome, notices=list(dict.fromkeys(notices)))
        if self._misfit:
            outcome = outcome.in_doubt(f"{self._misfit}; save it in the same layout")
        for path in _ran_uncompiled(self._candidate, tally.candidate_paths):
            subject = f'"{path_name(path)}"' if path else "the model"
            outcome = outcome.in_doubt(
                f"{subject} is compiled in the candidate, but ran uncompiled while it was "
                "observed, so the compiled code was not compared"
            )
        return outcome

    def why_nothing_matched(self, tally: Tally) -> InputError:
        if self._is_filtered:
            return InputError(
                "only and ignore leave no output to judge. A kernel is judged with its module, "
                'and "in:NAME" selects a module with all that is in it'
            )
        example = next(iter(tally.unmatched()["candidate"]), None)
        why = self._misfit or next(iter(self._notices), "one side may have no statistics")
        if example is not None and " " not in example and not self._misfit:
            nearest = closest(example, map(path_name, self._reference.units))
            why = (
                f'the candidate has "{example}", and the closest in the reference is "{nearest}"; '
                "pair them with a name map (--names REFERENCE=CANDIDATE, or names={...})"
            )
        return InputError(f"no op's output has a counterpart in the other run: {why}")


def _of_the_method(outcome: Outcome, tally: Tally) -> Iterator[str]:
    for change, place in () if outcome.finding else tally.harmless_changes.items():
        yield f"in {place}, {change}; on this input that is no more than rounding"
    if tally.has_lower_bounds and outcome.verdict in ("identical", "rounding"):
        yield (
            "some tensors were compared by their min, max, mean and norm alone, which cannot "
            "see values in the wrong place"
        )


def _of_the_run(side: Side) -> Iterator[str]:
    yield from (f"{side.role}: {text}" for text in side.store.notices())
    if side.lost:
        count = counted(len(side.lost), "tensor")
        yield f"{side.role}: {count} went by statistics, as {side.lost[0]}"
    if not side.store.is_whole():
        yield f"the {side.role} is not whole; what could be read of it was compared"


def _ran_uncompiled(side: Side, recorded: set[str]) -> Iterator[str]:
    """Compiled code hides its submodules, but for the few that it was told to leave alone."""
    for path in (path for path, unit in side.units.items() if unit.compiled):
        inside = [
            p for p, u in side.units.items() if u.parent and side.units[path] in u.parent.lineage()
        ]
        if 2 * len(recorded.intersection(inside)) > len(inside):
            yield path
