"""Which ops a diff is to judge: `only`, less `ignore`."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from opscope.errors import InputError, closest
from opscope.ops.identity import path_name
from opscope.ops.selector import Selector
from opscope.ops.unit import Unit
from opscope.values.diff.pairs import Pair


class Scope:
    def __init__(
        self, only: Sequence[Selector], ignore: Sequence[Selector], units: Mapping[str, Unit]
    ) -> None:
        self._only, self._ignore, self._units = only, ignore, units
        self._idle = dict.fromkeys(only, "only") | dict.fromkeys(ignore, "ignore")
        self._at = functools.cache(self._selectors_at)

    def chosen(self, pairs: Iterable[Pair]) -> list[Pair]:
        return list(filter(self._takes, pairs) if self._only or self._ignore else pairs)

    def require_matches(self) -> None:
        for selector, option in self._idle.items():
            raise unmatched_selector(option, selector, self._units)

    def _takes(self, pair: Pair) -> bool:
        op, moment = pair.maker or pair.reference.op, pair.candidate.op
        found = [
            selector
            for selector in self._at(op.path, op.kernel)
            if selector.id in (None, op.alias)
            and selector.matches_moment(moment.phase, moment.round, op.call, moment.rank)
        ]
        for selector in found:
            self._idle.pop(selector, None)
        is_wanted = not self._only or any(selector in self._only for selector in found)
        return is_wanted and not any(selector in self._ignore for selector in found)

    def _selectors_at(self, path: str, kernel: str | None) -> list[Selector]:
        unit = self._units.get(path) or Unit(path, "", None)
        return [s for s in (*self._only, *self._ignore) if s.matches_place(unit, kernel)]


def unmatched_selector(option: str, selector: Selector, paths: Iterable[str]) -> InputError:
    if selector.path is None and selector.pattern is None:
        return InputError(f'{option}: "{selector.text}" matches no compared op; widen it')
    nearest = closest(selector.text, map(path_name, paths))
    return InputError(f'{option}: "{selector.text}" matches no compared op; closest is "{nearest}"')
