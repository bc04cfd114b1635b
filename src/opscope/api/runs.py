"""Opening what was recorded."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.errors import InputError
from opscope.store.manifest import MANIFEST, read_json
from opscope.store.naming import RUNS_FOLDER, SPOOLS
from opscope.store.run import RunFolder
from opscope.store.salvage import SalvagedFolder, has_tables
from opscope.store.schema import FORMAT_NAME

if TYPE_CHECKING:
    from opscope.api.loaded_run import Run

_ACCEPTED = (
    "give the folder of an opscope run, an ATB dump, msProbe's dump.json or a folder above it, "
    "or a .npz, .safetensors or .npy file or a folder of them; or, for a workload, AICB's CSV or "
    "SimAI's text"
)
_OTHER_FILES = (".json", ".npz", ".npy", ".safetensors", ".bin", ".pt", ".pth", ".pkl", ".gguf")
# What opscope saves besides runs.
_NO_RUNS = {
    "bench": "a result of `opscope bench`; give it to `opscope report`, or two to `opscope diff`",
    "diff": "a saved diff, not a run; give it to `opscope report`",
    "tuning": "a tuned model, not a run; give it to `opscope report`, or run it with --model",
}


def open_store(folder: Path, salvage: bool = False, names: Collection[str] = ()) -> RunFolder:
    """Open a run, or another tool's files as one (docs/foreign.md).

    With `salvage`, damage and a newer format are notices rather than errors. `names` are paths
    known to exist, which settle whether a saved tensor's key `a.output` is a module or a's output.
    """
    try:
        folder.stat()
    except (OSError, ValueError) as error:
        reason = "cannot be read" if isinstance(error, PermissionError) else "does not exist"
        raise InputError(f"{folder}: not a run, as it {reason}; check the path") from None
    if folder.name == MANIFEST and _is_ours(folder.parent):
        folder = folder.parent
    if _is_ours(folder) and (folder / SPOOLS).is_dir():
        from opscope.api.llama.spools import rescue_spools

        rescue_spools(folder)
    if _is_ours(folder) and any(folder.glob("ranks/*.jsonl")):
        from opscope.api.workloads.recorded_runs import settle

        settle(folder)
    if _is_ours(folder) or (salvage and has_tables(folder)):
        return SalvagedFolder(folder) if salvage else RunFolder(folder)

    # Imported only now, since they would add a tenth of a second to opening one of our own.
    from opscope.formats.atb import AtbFolder, is_atb
    from opscope.formats.msprobe import MsprobeFolder, is_msprobe
    from opscope.formats.named import NamedFolder, tensor_files

    if _may_be_workload(folder) and not is_atb(folder):
        return open_workload(folder)
    if (kind := kind_of(folder)) in _NO_RUNS:
        raise InputError(f"{folder}: {_NO_RUNS[kind]}")
    if is_atb(folder):
        return AtbFolder(folder, salvage)
    if is_msprobe(folder):
        return MsprobeFolder(folder)
    if has_tables(folder):
        return RunFolder(folder)  # It says what is wrong with the manifest.
    if tensor_files(folder):
        return NamedFolder(folder, names)
    # The output folder of load.sh, say.
    inside = sorted(run for run in (folder / RUNS_FOLDER).glob("*") if _is_ours(run))
    if inside:
        raise InputError(f"{folder}: not a run, but it holds some; the newest is {inside[-1]}")
    if folder.suffix.lower() in (".pt", ".pth", ".pkl"):
        raise InputError(f"{folder}: a pickle; save its tensors with safetensors.torch.save_file")
    raise InputError(f"{folder}: not a run, nor any known kind of dump; {_ACCEPTED}")


def kind_of(path: Path) -> str:
    """Say what is at the path without reading it all: "dump" for whatever is nothing else."""
    folder = path.parent if path.name == MANIFEST else path
    if _is_ours(folder):
        return str(read_json(folder / MANIFEST).get("kind"))
    if _may_be_workload(path):
        from opscope.formats.workload_files import is_workload_file

        return "workload" if is_workload_file(path) else "dump"
    from opscope.report.diff_files import is_saved_diff
    from opscope.tuning.bench.results import is_results
    from opscope.tuning.folder import JOURNAL, is_tuned
    from opscope.tuning.folder import MANIFEST as TUNING

    if is_tuned(path) or path.name in (TUNING, JOURNAL) or os.path.isfile(path / JOURNAL):  # noqa: PTH113
        return "tuning"
    return "bench" if is_results(path) else "diff" if is_saved_diff(path) else "dump"


def open_workload(path: Path, world_size: int | None = None) -> RunFolder:
    """Open a workload: a run, AICB's CSV or SimAI's text (docs/comm-formats.md).

    `world_size` sizes the groups that another tool's file does not.
    """
    if _may_be_workload(path):
        from opscope.formats.workload_files import open_workload_file

        return open_workload_file(path, world_size)
    run = open_store(path)
    if run.manifest.get("kind") != "workload":
        raise InputError(
            f"{path}: holds no workload; give a run of `opscope comm`, AICB's CSV or SimAI's text"
        )
    return run


def _may_be_workload(path: Path) -> bool:
    return os.path.isfile(path) and path.suffix.lower() not in _OTHER_FILES  # noqa: PTH113


def _is_ours(folder: Path) -> bool:
    # ATB dumps into the current folder, which may hold some other program's manifest.
    try:
        return read_json(folder / MANIFEST).get("format") == FORMAT_NAME
    except InputError:
        return False


def load_run(folder: str | os.PathLike[str]) -> "Run":
    """Open the run, the ATB or msProbe dump, the named tensors, or the workload at this path.

    A run may be finished, killed, or still being recorded.
    """
    from opscope.api.loaded_run import Run

    store = open_store(Path(folder))
    if store.is_profile:
        from opscope.api.profiles.views import ProfileRun

        return ProfileRun(store)
    return Run(store)
