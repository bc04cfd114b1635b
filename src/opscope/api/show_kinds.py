"""Which view `opscope show` gives of a run. What is of no kind in `KINDS` holds values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opscope.api.deferred import defined_in
from opscope.errors import InputError
from opscope.store.run import RunFolder

# The JSON answer, and the lines of text.
View = tuple[dict[str, Any], list[str]]
_USUAL_ROWS = 40


@dataclass(frozen=True)
class Kind:
    holds: str
    # A module, imported when it is needed, and its function of the run and of these options.
    home: str
    function: str
    options: tuple[str, ...] = ()
    usual_limit: int | None = _USUAL_ROWS


_VALUES = Kind("values", "dumps.views", "view_of_values", ("only", "limit"))
KINDS = {
    "inspect": Kind(
        "an inspection",
        "inspections.views",
        "view_of_inspection",
        ("only", "depth", "limit"),
        usual_limit=None,
    ),
    "profile": Kind(
        "a profile",
        "profiles.views",
        "view_of_profile",
        ("only", "limit", "by", "warm_up", "threads"),
        usual_limit=None,  # Each of its views has one of its own.
    ),
    "rules": Kind("statistics", "rules.views", "view_of_statistics", ("only", "limit")),
    "harm": Kind("a ranking", "rules.views", "view_of_harms", ("limit",)),
    "workload": Kind("a workload", "workloads.views", "view_of_workload", ("limit",)),
    "prediction": Kind("a prediction", "workloads.prediction_views", "view_of_prediction"),
    "plan": Kind("a plan", "workloads.prediction_views", "view_of_plan", ("limit",)),
}


def view_of_run(store: RunFolder, **given: object) -> View:
    """`given` has every option of `show`, as None or empty if not typed. A limit of 0 is none."""
    kind = KINDS.get(str(store.manifest.get("kind")), _VALUES)
    for name, value in given.items():
        if value not in (None, ()) and name not in kind.options:
            use = "has nothing to narrow" if name in _VALUES.options else "is for profiles"
            use = "is for inspections" if name == "depth" else use
            raise InputError(
                f"--{name.replace('_', '-')} {use}, and {store.folder} holds {kind.holds}; "
                "leave it out"
            )
    if given["limit"] is None:
        given["limit"] = kind.usual_limit
    view: Callable[..., View] = defined_in(kind.home, kind.function)
    return view(store, **{name: given[name] for name in kind.options})
