"""`opscope show` for a prediction or a plan, whose answer is in its manifest."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opscope.api.show_kinds import View
from opscope.errors import InputError
from opscope.report.plans import render_plan
from opscope.report.predictions import render_prediction
from opscope.report.text import next_command
from opscope.store.run import RunFolder


def view_of_prediction(store: RunFolder) -> View:
    return _view(store, render_prediction)


def view_of_plan(store: RunFolder, limit: int) -> View:
    return _view(store, lambda data: render_plan(data, limit))


def _view(store: RunFolder, render: Callable[[dict[str, Any]], Iterable[str]]) -> View:
    with reading(store):
        data = store.manifest[store.manifest["kind"]]
        return data | {"folder": store.folder}, [*render(data), "", next_command(*data["next"])]


@contextlib.contextmanager
def reading(store: RunFolder) -> Iterator[None]:
    """The answer is plain JSON, which may have been edited or cut."""
    kind = store.manifest["kind"]
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{store.folder}: its {kind} cannot be read ({error!r}); make it again"
        ) from error
