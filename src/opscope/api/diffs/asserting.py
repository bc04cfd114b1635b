"""`opscope.assert_close`."""

import os
from typing import Any

from opscope.api.diffs.diffing import diff
from opscope.api.loaded_run import Run
from opscope.errors import InputError
from opscope.report.diffs import Diff


def assert_close(
    reference: Any, candidate: Any, inputs: Any = None, *, exact: bool = False, **options: Any
) -> Diff:
    """Fail a test, with the whole answer as its message, unless only rounding sets two apart.

    Args:
        reference: A model, as for `compare`, or a stored run, as for `diff`.
        candidate: One of the same kind.
        inputs: For models: what to run them on.
        exact: Fail on rounding too.
        options: Any other keyword of `compare` or `diff`.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if isinstance(reference, str | os.PathLike | Run):
        if inputs is not None:
            raise InputError(
                "inputs: stored runs have had theirs; leave it out, or give two models"
            )
        found = diff(reference, candidate, **options)
        if not isinstance(found, Diff):
            raise InputError("profiles hold times, not values; compare them with opscope.diff")
    else:
        from opscope.api.diffs.comparing import compare

        found = compare(reference, candidate, inputs, **options)
    if found.verdict not in (("identical",) if exact else ("identical", "rounding")):
        raise AssertionError(str(found))
    return found
