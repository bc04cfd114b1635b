"""`opscope.inspect`."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, overload

from torch import nn

from opscope.api.dumps.dumping import PathLike, require_module, running
from opscope.api.inspections.finishing import check_out, finish
from opscope.api.inspections.layouts import layout_of
from opscope.api.inspections.session import Session
from opscope.api.inspections.stages import Stages
from opscope.api.inspections.stored import Origin
from opscope.api.inspections.subject import Subject, call_on_copy
from opscope.api.inspections.traffic import published_job
from opscope.api.inspections.watching import EVERY_OP
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.inputs.calling import Inputs, as_arguments
from opscope.messages import counted
from opscope.ops.roots import Roots
from opscope.ops.tree import wrapper_chain
from opscope.precision.control.eager import staying_eager
from opscope.report.inspection import Inspection
from opscope.store.folder import create_run
from opscope.torch_private.modules import is_compiled

if TYPE_CHECKING:
    from opscope.report.harms import Harms

# Rows of --data after the first are read for their values while this lasts.
_ROWS_SECONDS = 10


@overload
def inspect(
    model: nn.Module,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    layout: Mapping[str, object] | None = None,
    force: bool = False,
) -> Inspection: ...


@overload
def inspect(
    model: nn.Module,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    recipe: str,
    keep: int | None = None,
    force: bool = False,
) -> "Harms": ...


def inspect(
    model: nn.Module,
    inputs: Inputs,
    out: PathLike | None = None,
    *,
    layout: Mapping[str, object] | None = None,
    recipe: str | None = None,
    keep: int | None = None,
    force: bool = False,
) -> "Inspection | Harms":
    """Return findings, and each layer's values, time, errors in INT8 and FP8, and traffic.

    The model is called up to 25 times, without gradients. Its buffers and the random number
    generators are put back after each. The run's folder gets a `report.html`.

    Args:
        model: Any module, wrapped or not.
        inputs: A dict of keyword arguments, a tuple of positional ones, or a tensor.
        out: The run's folder; by default a new one under `opscope-runs/`.
        layout: Flags of `opscope comm`, as `{"world_size": 8, "frame": "FSDP"}`, under which to
            predict the bytes that each layer sends.
        recipe: Instead, rank the GEMMs by the harm that this recipe does to the output and the
            gradients, and write a rules file that keeps the worst in high precision.
        keep: How many GEMMs that file keeps; by default those that stand out.
        force: Replace a run that is in `out`.
    """
    require_module(model)
    arguments, flags, title = as_arguments(inputs), layout_of(layout), _title_of(model)
    if recipe is not None:
        from opscope.api.harms.harming import harms_of_call

        if flags:
            raise InputError("layout cannot be used with a recipe; leave out one of the two")
        options = Options(kind="harm", recipe=recipe, keep=keep)
        return harms_of_call(model, arguments, out, options, force, title)
    if keep is not None:
        raise InputError("keep is for a recipe; give one, or leave it out")
    *wrappers, inner = wrapper_chain(model)
    callee = next((wrapper for wrapper in wrappers if not is_compiled(wrapper)), inner)
    subject = Subject(
        inner, partial(call_on_copy, callee, arguments), is_compiled=callee is not model
    )
    options = Options(kind="inspect", layout=tuple(flags.items()))
    folder = None if out is None else Path(out)
    return finish(
        record_calls(iter([subject]), folder, options, force, title, Stages()), Origin(title)
    )


def record_calls(
    subjects: Iterator[Subject],
    out: Path | None,
    options: Options,
    force: bool,
    label: str,
    stages: Stages,
) -> Path:
    """Study the first call. The others add their values."""
    first = next(subjects)
    check_out(out, force)
    if options.layout:  # A layout that does not suit the model must cost no run.
        published_job(first.model, dict(options.layout), lambda _: None)
    with stages.shown(), staying_eager():
        first.run()  # Nor must inputs that do not. A first call also sets lazy modules up.
        roots = Roots(first.model)
        session = Session(roots, create_run(out, options.kind, label, force), options)
        with running(session, roots, session.watcher.dump.describe_model):
            with stages.doing("values"):
                _read_values(session, first, subjects)
            session.study(first, stages)
    return session.recording.folder


def _read_values(session: Session, first: Subject, others: Iterator[Subject]) -> None:
    session.watcher.next_settings = [EVERY_OP] * 2  # A generation's prefill, and a decode.
    first.run()
    session.watcher.next_settings = []
    end_s = time.monotonic() + _ROWS_SECONDS
    for count, subject in enumerate(others, 1):
        if time.monotonic() > end_s:
            session.recording.notice(f"values are those of the first {counted(count, 'row')}")
            return
        subject.run()


def _title_of(model: nn.Module) -> str:
    return type(wrapper_chain(model)[-1]).__name__
