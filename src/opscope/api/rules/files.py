"""The files that a run under rules reads before it starts."""

import runpy
import traceback
from collections.abc import Iterable
from pathlib import Path

from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.precision.request import Request

_loaded: set[str] = set()


def request_of(options: Options) -> Request:
    return Request(options.rules, options.recipe, options.per_rank, options.first_step)


def load_features(files: Iterable[str]) -> None:
    """Run the user's Python files, which register features and linear classes."""
    for file in files:
        if file in _loaded:
            continue
        if not Path(file).is_file():
            raise InputError(f"--features: {file} does not exist; give a Python file")
        try:
            runpy.run_path(file, run_name=Path(file).stem)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == file]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            raise InputError(f"{file}:{line}: {type(error).__name__}: {error}") from error
        _loaded.add(file)
