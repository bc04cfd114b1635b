"""Puts files on disk, within the size cap, and links those that repeat."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

Content = Sequence[bytes | memoryview]


class Output:
    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._in_commit: dict[Hashable, Path] = {}
        # What each place in the model last held. It finds a weight again in the next round,
        # whoever uses it, and is no larger than the model.
        self._last_at: dict[Hashable, tuple[Hashable, Path]] = {}

    def start_commit(self) -> None:
        self._in_commit.clear()

    def share(
        self, file: Path, place: Hashable, key: Hashable, content: Callable[[], Content]
    ) -> None:
        """Create a file, as a hard link if one with the same key is known."""
        last_key, last_file = self._last_at.get(place, (None, None))
        twin = self._in_commit.get(key) or (last_file if last_key == key else None)
        if twin is None or not _link(file, twin):
            self.create(file, content())
        self._in_commit[key] = file
        self._last_at[place] = key, file

    def create(self, file: Path, content: Content) -> None:
        # Exclusively: writing over a linked file would change other rounds too.
        self._write(file, "xb", content)

    def append(self, file: Path, header: bytes, content: bytes | memoryview) -> None:
        """Add to a file, which starts with `header`."""
        self._write(file, "ab", [content] if file.exists() else [header, content])

    def replace(self, file: Path, text: str) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{file.name}.partial")
        try:
            self._write(partial, "wb", [text.encode()])
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def _write(self, file: Path, mode: str, content: Content) -> None:
        self._spend(sum(map(len, content)))
        with file.open(mode) as stream:
            stream.writelines(content)


def _link(file: Path, twin: Path) -> bool:
    # The file system may have no links or no more of them, and the twin may have been deleted.
    with contextlib.suppress(OSError):
        file.hardlink_to(twin)
        return True
    return False
