"""`opscope.profile`."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from torch import nn

from opscope.api.dumps.dumping import PathLike, as_names, require_module, running
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.kernels.tape import hooks_allowed
from opscope.ops.roots import Roots
from opscope.ops.selection import Selection
from opscope.ops.tracker import Tracker
from opscope.store.budget import DEFAULT_MAX_BYTES
from opscope.store.folder import create_run
from opscope.store.launch import current_launch
from opscope.store.recording import Recording
from opscope.timing.machine import MAX_THREADS, store_peaks
from opscope.timing.pytorch.choosing import is_beyond
from opscope.timing.pytorch.mode import TimingMode
from opscope.timing.pytorch.profiler import Profiler


@contextlib.contextmanager
def profile(
    model: nn.Module,
    out: PathLike | None = None,
    only: str | Iterable[str] | None = None,
    *,
    warm_up: int | None = None,
    threads: int | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
    force: bool = False,
) -> Iterator[Path]:
    """Time every kernel on every thread inside the `with` block, which is given the run's folder.

    Backward passes, the loss and the optimiser are timed too.

    Args:
        model: Any module, wrapped or not. It is left as it is, and so are its results.
        out: The run's folder; by default a new one under `opscope-runs/`.
        only: Names of ops, or patterns. A module's name takes every kernel inside it.
        warm_up: How many first rounds to leave out of summaries. By default, the first of
            prefill and the first of decode, each only if there are later ones.
        threads: torch's thread count within the block.
        max_bytes: Recording stops at this size, and the model runs on.
        force: Replace a run that is in `out`.

    Raises:
        InputError: Before the block runs, if an argument cannot be used.
    """
    options = Options(
        kind="profile", only=as_names(only), warm_up=warm_up, threads=threads, max_bytes=max_bytes
    )
    with profiling(model, out, options, force) as session:
        yield session.recording.folder
    if not current_launch().rank:
        store_peaks(session.recording.folder)


class ProfileSession:
    """Joins a tracker, a profiler and a run folder, from the start of a recording to its end."""

    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self._options = options
        # Set by `stop`: whatever was asked for by name and never turned up.
        self.unmatched: list[str] = []
        self.recording = Recording(folder, options.kind, options.max_bytes)
        selectors = options.settings().selectors
        self.profiler = Profiler(self.recording, roots, selectors, options.warm_up, options.threads)
        self._tracker = Tracker(roots, [self.profiler], partial(TimingMode, self.profiler))

    def start(self) -> None:
        self.profiler.start()
        self._tracker.attach()
        self._tracker.watch_outside(self.profiler)

    def stop(self) -> None:
        """Detach from everything. When this returns, all that was recorded is on disk."""
        self._tracker.detach()
        try:
            self.unmatched = self.profiler.close()
            # The command that started this process knows what the others matched, and says it.
            for problem in () if self._options.is_supervised else self.unmatched:
                self.recording.notice(problem)
        except Exception as fault:
            self.recording.abort(fault)
        finally:
            self.recording.close()


@contextlib.contextmanager
def profiling(
    model: nn.Module, out: PathLike | None, options: Options, force: bool, label: str | None = None
) -> Iterator[ProfileSession]:
    require_module(model)
    hooks_allowed()
    roots = Roots(model)
    if (options.threads or 0) > MAX_THREADS:
        raise InputError(f"threads: {options.threads} is too many; give at most {MAX_THREADS}")
    in_model = [selector for selector in options.settings().selectors if not is_beyond(selector)]
    selection = Selection(in_model, "kernel", with_children=True)
    for problem in selection.misplaced(roots.units()).values():
        raise InputError(f"only: {problem}")

    label = label or roots.trees[0].root.type_name
    folder = create_run(None if out is None else Path(out), options.kind, label, force)
    session = ProfileSession(roots, folder, options)
    with running(session, roots, session.profiler.describe_model):
        yield session
