"""`opscope.dump`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch import nn

from opscope.api.dumps.session import Session
from opscope.api.running.attach import AnySession
from opscope.api.running.options import Format, Options
from opscope.api.running.prepare import check_options
from opscope.errors import InputError
from opscope.ops.roots import Roots
from opscope.ops.selection import Selection
from opscope.ops.selector import Depth
from opscope.store.budget import DEFAULT_MAX_BYTES
from opscope.store.folder import create_run
from opscope.store.run import RunFolder
from opscope.values.settings import Settings, Task

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def dump(
    model: nn.Module,
    out: PathLike | None = None,
    task: Task = "statistics",
    depth: Depth = "module",
    only: str | Iterable[str] | None = None,
    config: PathLike | None = None,
    *,
    backward: bool = False,
    until_nan: bool = False,
    ignore: str | Iterable[str] | None = None,
    format: Format = "opscope",
    max_bytes: int = DEFAULT_MAX_BYTES,
    force: bool = False,
) -> Iterator[Path]:
    """Record what `model` computes inside the `with` block, which is given the run's folder.

    Args:
        model: Any module, wrapped or not. It is left as it is, and so are its results.
        out: The run's folder; by default a new one under `opscope-runs/`.
        task: "statistics", or "tensor" or "all" to store the values too.
        depth: "layer", "module" or "kernel".
        only: Names of ops, or patterns; by default all of them.
        config: A JSON file that decides all of the above, and may be edited meanwhile.
        backward: Record gradients too.
        until_nan: Instead, check every kernel in the block, and end the block at the first that
            makes a NaN or an Inf. Only that op is stored.
        ignore: With `until_nan`, ops whose NaN or Inf is an alarm only if it reaches the loss.
        format: "atb" also writes msProbe's ATB tree, in `out`.
        max_bytes: Recording stops at this size, and the model runs on.
        force: Replace a run that is in `out`.

    Raises:
        InputError: Before the block runs, if an argument or the config cannot be used.
        FloatingPointError: With `until_nan`, once the run is written. It names the op.
    """
    options = Options(
        task=None if task == Settings.task else task,
        depth=None if depth == Settings.depth else depth,
        only=as_names(only),
        backward=backward,
        until_nan=until_nan,
        ignore=as_names(ignore) if ignore else (),
        config=None if config is None else str(Path(config).absolute()),
        format=format,
        max_bytes=max_bytes,
    )
    if not until_nan:
        with recording(model, out, options, force) as session:
            yield session.recording.folder
        return

    halted: Session | None = None
    try:
        with recording(model, out, options, force) as halted:
            yield halted.recording.folder
    except (Exception, SystemExit) as error:
        # When another rank has stopped, this one learns of it from a broken collective.
        if halted is not None and (answer := _nan_answer(halted)):
            raise FloatingPointError(answer).with_traceback(error.__traceback__) from None
        raise
    if answer := _nan_answer(halted):
        raise FloatingPointError(answer)


def _nan_answer(session: Session) -> str | None:
    from opscope.report.nans import render_origin, render_outcome
    from opscope.values.nan.outcome import outcome_of

    with contextlib.suppress(InputError):
        outcome = outcome_of(RunFolder(session.recording.folder))
        if outcome is not None and outcome.origin is not None:
            return "\n".join(render_outcome(outcome))
    unsaved = session.watch and session.watch.origin
    return "\n".join(render_origin(unsaved)) if unsaved else None


def as_names(only: str | Iterable[str] | None) -> tuple[str, ...]:
    if only is None:
        return ()
    names = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    if not names:
        raise InputError("only: an empty list selects nothing; pass None to record every op")
    return names


@contextlib.contextmanager
def recording(
    model: nn.Module, out: PathLike | None, options: Options, force: bool, label: str | None = None
) -> Iterator[Session]:
    require_module(model)
    roots = Roots(model)
    if options.config is None:
        settings = options.settings()
        selection = Selection(settings.selectors, settings.depth, with_children=False)
        for problem in selection.misplaced(roots.units()).values():
            raise InputError(f"only: {problem}")

    label = label or roots.trees[0].root.type_name
    check_options(options)
    folder = create_run(None if out is None else Path(out), options.kind, label, force)
    session = Session(roots, folder, options)
    with running(session, roots, session.dump.describe_model):
        yield session


@contextlib.contextmanager
def running(
    session: AnySession, roots: Roots, describe_model: Callable[[], None]
) -> Iterator[None]:
    try:
        describe_model()
    except OSError as error:
        session.recording.abort(error)
    try:
        session.start()
        yield
    finally:
        if not roots.trees[0].rounds.count:
            session.recording.notice(
                "nothing was recorded: the model was not called, or only from compiled code"
            )
        session.stop()


def require_module(model: object, argument: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{argument}: a {type(model).__name__} is not a torch.nn.Module; pass the module itself"
        )
