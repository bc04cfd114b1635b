"""`opscope.rules`, and what goes with it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

from torch import nn

from opscope.api.dumps.dumping import PathLike, require_module, running
from opscope.api.rules.files import request_of
from opscope.api.rules.session import RulesSession
from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.ops.roots import Roots
from opscope.precision.control import linears
from opscope.precision.control.names import assign_names
from opscope.precision.control.planner import Planner
from opscope.precision.rules import features
from opscope.precision.rules.actions import Merge
from opscope.store.budget import DEFAULT_MAX_BYTES
from opscope.store.folder import create_run

Function = TypeVar("Function", bound=Callable[..., Any])


@contextlib.contextmanager
def rules(
    model: nn.Module,
    file: PathLike | None = None,
    out: PathLike | None = None,
    *,
    recipe: str | None = None,
    first_step: int = 0,
    per_rank: bool = False,
    max_bytes: int = DEFAULT_MAX_BYTES,
    force: bool = False,
) -> Iterator[Path]:
    """Run `model` under precision rules inside the `with` block, which is given the run's folder.

    Call `opscope.step()` at the end of each training step, on every rank.

    Args:
        model: Any module, wrapped or not. Its parameters and state dict stay as they are.
        file: The rules, in Transformer Engine's debug YAML. It may be edited meanwhile.
        out: The run's folder; by default a new one under `opscope-runs/`.
        recipe: The format of every GEMM that no rule decides, as "fp8", "mxfp8" or "nvfp4".
            It beats the file's. With none in either place, they keep their precision.
        first_step: The number of the first step, for training that resumes.
        per_rank: Keep each rank's statistics apart, and never talk to the other ranks.
        max_bytes: Logging stops at this size; the rules hold on.
        force: Replace a run that is in `out`.

    Raises:
        InputError: Before the block runs, if an argument or the file cannot be used.
    """
    options = Options(
        kind="rules",
        rules=None if file is None else str(Path(file).absolute()),
        recipe=recipe,
        first_step=first_step,
        per_rank=per_rank,
        max_bytes=max_bytes,
    )
    with ruling(model, out, options, force) as session:
        yield session.recording.folder


def step() -> None:
    """End a training step: merge its statistics and write them. Without rules it does nothing."""
    for session in list(RulesSession.running):
        session.end_step()


@contextlib.contextmanager
def ruling(
    model: nn.Module, out: PathLike | None, options: Options, force: bool, label: str | None = None
) -> Iterator[RulesSession]:
    require_module(model)
    roots = Roots(model)
    for other in RulesSession.running:
        if any(t.find(model) for t in other.roots.trees):
            raise InputError("model: it runs under rules already; put all of them in one file")
    planner = Planner(roots, *request_of(options).read())
    planner.rules_by_layer()  # A contradiction must cost no earlier run.

    label = label or roots.trees[0].root.type_name
    folder = create_run(None if out is None else Path(out), options.kind, label, force)
    session = RulesSession(roots, folder, options)
    session.ruler.report_problems()
    with running(session, roots, session.ruler.describe):
        yield session


def infer_and_assign_layer_names(model: nn.Module | list[nn.Module]) -> None:
    """Set each module's `name` to `model.` and its path, as Transformer Engine's tools do.

    Call it before `opscope.rules`. A list stands for the chunks of a pipeline stage.
    """
    for chunk in model if isinstance(model, list) else [model]:
        require_module(chunk)
        assign_names(chunk)


@overload
def register_feature(function: Function, /) -> Function: ...


@overload
def register_feature(
    *, name: str | None = None, modifies: bool = False, merge: Merge = "mean"
) -> Callable[[Function], Function]: ...


def register_feature(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    modifies: bool = False,
    merge: Merge = "mean",
) -> Any:
    """Decorate a function, to make it a feature that a rules file can name.

    Its first argument is a copy of the tensor. The others are the feature's keys in the file,
    except `layer`, `tensor_name`, `gemm` and `step`, which are filled in. It returns a number to
    log, or a dict of them.

    Args:
        name: The feature's name; by default the function's.
        modifies: It returns a tensor instead, which the GEMM then takes or gives.
        merge: How the numbers of micro-batches and ranks combine: "sum", "min", "max", or a
            "mean" that is weighted by their tensors' sizes.
    """

    def register(function: Function) -> Function:
        if not callable(function):
            raise InputError(f"{function!r} is not a function; to name a feature, pass name=")
        features.register(function, name or getattr(function, "__name__", ""), modifies, merge)
        return function

    return register if function is None else register(function)


def register_linear(
    cls: type[nn.Module],
    weights: str | Iterable[str] = "weight",
    forward: Callable[..., Any] | None = None,
) -> type[nn.Module]:
    """Put the GEMMs of a class of your own, and of its subclasses, under the rules.

    Args:
        cls: It multiplies by its weights, or by slices of them, with `F.linear`, `@`, `matmul`,
            `mm`, `addmm` or `grouped_mm`.
        weights: The names of those parameters. Each is a layer.
        forward: For a class that multiplies in another way, such as an autograd function or a
            kernel of its own: the same method written with those ops. It is called instead while
            a rule changes the layer's numbers.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise InputError(f"cls: {cls!r} is not a subclass of torch.nn.Module; pass the class")
    names = (weights,) if isinstance(weights, str) else tuple(weights)
    if not names:
        raise InputError('weights: the list is empty; name a parameter, as "weight"')
    linears.registered[cls] = linears.Kind(names, forward)
    return cls
