"""`opscope.diff`."""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from opscope.api.diffs.kinds import Finding, differ_for
from opscope.api.diffs.options import Names, Precisions, Selectors, request_of
from opscope.api.diffs.settling import how_to_settle
from opscope.api.llama.diffing import (
    compare_with_model,
    is_llama_folder,
    is_model_for,
    settled_by_its_model,
)
from opscope.api.loaded_run import Run
from opscope.api.runs import open_store
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.report.diff_files import check_output, write_diff
from opscope.report.diffs import Diff
from opscope.report.progress import progress_bar
from opscope.report.text import short_path
from opscope.store.run import RunFolder
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.search import Request, find_fault

if TYPE_CHECKING:
    from torch import nn

Source = str | os.PathLike[str] | Run


def diff(
    reference: "Source | nn.Module",
    candidate: Source,
    *,
    replay: "nn.Module | None" = None,
    names: Names = None,
    precision: Precisions = None,
    only: Selectors = None,
    ignore: Selectors = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Diff | Finding:
    """Compare two stored runs, and name the first op at fault.

    Two profiles show what got slower, two workloads where their collectives differ, and two results
    of `opscope bench` what one machine gains over the other.

    Args:
        reference: The run that is taken to be right: ours, an ATB tree, msProbe's dump, or a
            .npz or .safetensors file of named tensors. Against a run of llama.cpp, it may be the
            Hugging Face model itself, or its name or folder.
        candidate: The run in doubt.
        replay: The reference's model. It is rerun on the candidate's stored values, which tells
            the error that each op made from the error that it inherited.
        names: Parts of the reference's paths, and what the candidate calls them; or a file of them.
        precision: Quantisation that the dtypes do not show, as "int8" or {"*.mlp": "int8"}.
        only: Names or patterns of the ops to judge; by default all.
        ignore: Those not to judge, such as an op that is meant to differ.
        out: Where to save the answer: a .json or .csv file, a folder for both, or a .html page.
        force: Replace what is there.

    Raises:
        InputError: If a run cannot be read at all, or the two have no op in common.
    """
    request = request_of(names, precision, only, ignore)
    check_output(out, force)
    if (model := _model_for(reference, candidate, replay)) is not None:
        store = open_store(_path_of(candidate, "candidate"), salvage=True)
        found = Diff(compare_with_model(model, store, request), candidate=short_path(store.folder))
        write_diff(found, out)
        return found
    paths = _path_of(reference, "reference"), _path_of(candidate, "candidate")
    given = {"names": names, "precision": precision, "only": only, "ignore": ignore}
    if differ := differ_for(*paths, given | {"replay": replay is not None}):
        finding: Finding = differ.compare(*paths, request)
        differ.save(finding, out)
        return finding
    if replay is not None:
        from opscope.api.dumps.dumping import require_module
        from opscope.values.diff.rerun.model_replay import ModelReplay

        require_module(replay, "replay")
        request = replace(request, replay=ModelReplay(replay))

    stores = open_both(reference, candidate, request)
    outcome = searched(*stores, request)
    if outcome.unsettled_round is not None and replay is None and is_llama_folder(paths[1]):
        outcome = settled_by_its_model(*stores, request) or outcome
    settle_with = how_to_settle(outcome, *stores, request)
    found = Diff(outcome, settle_with, *map(short_path, paths))
    write_diff(found, out)
    return found


def _model_for(reference: object, candidate: object, replay: object) -> "nn.Module | None":
    """Return the model that stands in for a reference run, if one does."""
    if not is_model_for(reference, candidate.folder if isinstance(candidate, Run) else candidate):
        return None
    if replay is not None:
        raise InputError("replay: the reference is a model already, and is rerun; leave this out")
    if not isinstance(reference, str | os.PathLike):
        return cast("nn.Module", reference)
    from opscope.inputs.hub import load_alone

    return load_alone(ModelRequest(str(reference)))


def open_both(
    reference: object, candidate: Source, request: Request
) -> tuple[RunFolder, RunFolder]:
    ours = open_store(_path_of(reference, "reference"), salvage=True)
    known = {entry["path"] for entry in ours.manifest["model"]} | {*request.names.values()}
    return ours, open_store(_path_of(candidate, "candidate"), salvage=True, names=known)


def searched(reference: RunFolder, candidate: RunFolder, request: Request) -> Outcome:
    with progress_bar() as progress, _collecting_rarely():
        return find_fault(reference, candidate, request, progress)


def _path_of(source: object, role: str) -> Path:
    if isinstance(source, Run):
        return source.folder
    if isinstance(source, str | os.PathLike):
        return Path(source)
    raise InputError(
        f"{role}: a {type(source).__name__} is not a stored run; give its path, or use "
        "opscope.compare for live models"
    )


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Rows are made by the hundred thousand, and seeking garbage among them doubles the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
