"""Runs the `sh` and `python` blocks of the guides, in order, as a reader in a clone would.

A command that should fail ends in `# exits 1`. `<!-- prints: TEXT -->` after a block says what
its output holds. A block of any other language is not run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("docs/jobs/*.md"), *ROOT.glob("docs/moving/*.md")])
PARTS = re.compile(r"^```(sh|python)\n(.*?)^```$|^<!-- prints: (.*?) -->$", re.M | re.S)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_guide_works_as_written(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    parts = PARTS.findall(page.read_text(encoding="utf-8"))
    assert any(expected for _, _, expected in parts), "the page checks none of its output"
    output = ""
    for language, code, expected in parts:
        if expected:
            assert expected in " ".join(output.split())
            continue
        script = re.sub(r"\s+# exits (\d+)\b.*", r" && exit 99 || test $? = \1", code)
        done = subprocess.run(
            ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", code],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "COLUMNS": "160"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        output = done.stdout
        assert done.returncode == 0, code + output
