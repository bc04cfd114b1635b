"""A progress bar on stderr, which shows only on a terminal and only once the work proves slow."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opscope.messages import printable

_PATIENCE_S = 0.5


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the share that is done, and what is being done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda share, doing: None
        return

    start_s = time.monotonic()
    bar: Any = None

    def update(share: float, doing: str) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - start_s > _PATIENCE_S:
            bar = _started_bar()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=share, description=printable(doing))

    try:
        yield update
    finally:
        if bar is not None:
            bar.stop()


def with_progress(batches: Sequence[Any]) -> Iterator[Any]:
    with progress_bar() as update:
        for done, batch in enumerate(batches):
            update(done / len(batches), "Running")
            yield batch


def _started_bar() -> Any:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    # What is being done may hold a name with brackets, which rich would take for markup.
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=1.0)
    bar.start()
    return bar
