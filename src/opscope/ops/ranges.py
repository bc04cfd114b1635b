"""Sets of whole numbers, as users write them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranges:
    """Inclusive spans; an end of None is open."""

    spans: tuple[tuple[int, int | None], ...]

    def __contains__(self, number: int | None) -> bool:
        return number is not None and any(
            first <= number and (last is None or number <= last) for first, last in self.spans
        )

    @classmethod
    def parse(cls, text: str) -> "Ranges | None":
        """Read `3`, `3-5` or `3-`, or several joined by `+`. Return None for anything else."""
        spans = []
        for part in text.split("+"):
            found = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:(-)\s*([0-9]{1,18})?\s*)?", part)
            if not found:
                return None
            first = int(found[1])
            last = int(found[3]) if found[3] else None if found[2] else first
            if last is not None and last < first:
                return None
            spans.append((first, last))
        return cls(tuple(spans))
