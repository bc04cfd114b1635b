import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def cli(tmp_path):
    """Run the real command line in the test's folder, and check its exit code."""

    def run(*arguments, code=0, env=None):
        done = subprocess.run(
            [sys.executable, "-m", "opscope", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"COLUMNS": "160"} | (env or {}),
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return SHARED_DATA


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def browse():
    """Give `browsing.opened`: `with browse(file) as report`."""
    import browsing

    if browsing.chromium() is None:
        pytest.skip("Chromium is not on PATH; install it, or set OPSCOPE_CHROMIUM")
    return browsing.opened
