"""What the real msProbe dumps reads back as what our own recorder saw of the same model."""

import json
import os
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
import torch
from formats import msprobe_program
from models import rows, stored

import opscope

MSPROBE = os.environ.get("OPSCOPE_MSPROBE") or shutil.which("msprobe")
pytestmark = pytest.mark.skipif(
    not MSPROBE, reason="msprobe is neither on PATH nor named by OPSCOPE_MSPROBE"
)
KEY = ("path", "phase", "round", "call", "role", "index", "name")


def dumped(tmp_path, *options):
    """Return msProbe's dump and our own run."""
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    python = Path(MSPROBE).with_name("python")
    subprocess.run([python, msprobe_program.__file__, theirs, *options], check=True, timeout=200)
    model = msprobe_program.Net()
    with opscope.dump(model, ours, task="all", backward=True):
        for step in range(2):
            msprobe_program.train(model, step)
    return theirs, ours


def module_rows(folder, table="tensors", key=KEY):
    found = (row for row in rows(folder, table, kernel=None) if row["path"])
    return {tuple(map(row.get, key)): row for row in found}


def test_tensors_of_modules_and_apis(tmp_path):
    theirs, ours = dumped(tmp_path, "tensor", "mix", "statistics")
    found, expected = module_rows(theirs), module_rows(ours)
    their_run, our_run = opscope.load_run(theirs), opscope.load_run(ours)

    assert their_run.notices == []
    assert found.keys() == expected.keys()
    assert [k for k in found if k[1] == "forward"] == [k for k in expected if k[1] == "forward"]
    for key, row in found.items():
        torch.testing.assert_close(stored(their_run, row), stored(our_run, expected[key]))
        assert row["argument"] in (None, expected[key]["argument"])

    found, expected = (module_rows(each, "ops", KEY[:4]) for each in (theirs, ours))
    for key, op in found.items():
        assert op["type"] == expected[key]["type"]
        if op["phase"] == "forward":
            assert op["source"] == expected[key]["source"]
        if op["path"] != "norm":  # msProbe counts a recomputation as one more call.
            assert op["execution"] == expected[key]["execution"]
    assert json.loads(found["blocks.1", "forward", 0, 0]["arguments"]) == {"scale": 0.5}
    kernels = rows(theirs, "ops", path="blocks.1.act", kernel="Torch.tanh", round=1)
    assert [(op["phase"], op["call"], op["execution"]) for op in kernels] == [
        ("forward", 0, 6),
        ("forward", 1, 7),
        ("backward", 0, 7),
        ("backward", 1, 6),
    ]


def test_statistics_and_crcs_of_modules(tmp_path):
    theirs, ours = dumped(tmp_path, "statistics", "L0", "md5")
    expected, our_run = module_rows(ours), opscope.load_run(ours)

    assert opscope.load_run(theirs).manifest["checksum"] == "crc32"
    for key, row in module_rows(theirs).items():
        for column in ("min", "max", "mean", "l2_norm", "nan_count", "inf_count"):
            if row[column] is not None:
                assert row[column] == pytest.approx(expected[key][column], rel=4e-3, abs=1e-6)
        values = stored(our_run, expected[key]).flatten().view(torch.uint8)
        assert row["checksum"] == zlib.crc32(values.numpy())


def test_apis_alone(tmp_path):
    theirs, ours = dumped(tmp_path, "tensor", "L1", "statistics")
    logits = opscope.load_run(theirs).tensor("", kernel="Functional.linear", call=2, round=1)
    torch.testing.assert_close(logits, opscope.load_run(ours).tensor("head", round=1))
