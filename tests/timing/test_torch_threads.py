"""The threads of PyTorch's profile, against regions whose timing is planted."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import opscope
from opscope.kernels.tape import Hooked, hooked
from opscope.timing.pytorch import profiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="threads are seen only on Linux")

WAIT_NS = 300_000_000
MOST, LITTLE = 0.6 * WAIT_NS, 0.4 * WAIT_NS
_library = torch.library.Library("planted", "FRAGMENT")
_library.define("run(Tensor x) -> Tensor")
_actions = []
_library.impl("run", lambda x: (_actions.pop()(), x.new_empty(1))[1], "CPU")


class Planted(nn.Module):
    def forward(self, action):
        _actions.append(action)
        return torch.ops.planted.run(torch.empty(1))


@pytest.fixture(scope="module")
def library_file(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    file = tmp_path_factory.mktemp("planted") / "planted.so"
    source = Path(__file__).with_name("planted.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-z,now", source, "-o", file], check=True)
    return file


@pytest.fixture
def planted(library_file):
    return ctypes.CDLL(str(library_file))


def rows_of(out, kernel, table="timings"):
    return [
        row for row in opscope.load_run(out).table(table).to_pylist() if row["kernel"] == kernel
    ]


def time_planted(out, action):
    model = Planted()
    with opscope.profile(model, out):
        model(action)
    return rows_of(out, "planted.run")


@pytest.mark.parametrize("slow", [0, 1])
def test_the_wait_is_on_the_thread_that_finished_first(out, planted, slow):
    rows = time_planted(out, lambda: planted.unbalanced(slow, WAIT_NS // 1000, 0))
    assert [(row["thread"], row["region"]) for row in rows] == [(0, 0), (1, 0)]
    working, waiting = rows[slow], rows[1 - slow]
    assert working["sync_ns"] - working["start_ns"] >= WAIT_NS
    assert working["end_ns"] - working["sync_ns"] < LITTLE
    assert waiting["sync_ns"] - waiting["start_ns"] < LITTLE
    assert waiting["end_ns"] - waiting["sync_ns"] > MOST
    assert [row["inner_barriers"] for row in rows] == [0, 0]


def test_an_inner_barrier_is_kept_apart(out, planted):
    waiting, working = time_planted(out, lambda: planted.unbalanced(1, WAIT_NS // 1000, 1))
    assert (waiting["inner_barriers"], working["inner_barriers"]) == (1, 1)
    assert working["inner_wait_ns"] < LITTLE < MOST < waiting["inner_wait_ns"]
    assert waiting["end_ns"] - waiting["sync_ns"] < LITTLE


def test_a_library_loaded_during_the_profile_is_seen(out, library_file, tmp_path):
    model = Planted()
    with opscope.profile(model, out):
        late = ctypes.CDLL(shutil.copy(library_file, str(tmp_path / "late.so")))
        model(lambda: late.unbalanced(0, 0, 0))
    assert [row["thread"] for row in rows_of(out, "planted.run")] == [0, 1]


def test_events_beyond_the_buffer_are_counted(out, planted, monkeypatch, capsys):
    monkeypatch.setattr(profiler, "TAPE_ROWS", 2)
    regions, threads = 12, 2
    rows = time_planted(out, lambda: planted.many_regions(regions, threads))
    (round,) = opscope.load_run(out).table("rounds").to_pylist()
    dropped = json.loads(round["settings"])["dropped_events"]
    assert dropped > 0
    assert len(rows) + dropped == regions * threads
    assert f"{dropped:,} thread events were dropped" in capsys.readouterr().err


def test_torchs_own_regions_lie_within_their_op(out):
    model, before = nn.ReLU(), torch.get_num_threads()
    with opscope.profile(model, out, threads=3):
        model(torch.ones(1 << 20))
    assert torch.get_num_threads() == before
    (span,), rows = rows_of(out, "aten.relu", "spans"), rows_of(out, "aten.relu")
    assert [row["thread"] for row in rows] == [0, 1, 2]
    for row in rows:
        names = "fork_ns", "start_ns", "sync_ns", "end_ns"
        instants = [span["start_ns"], *(row[name] for name in names), span["end_ns"]]
        assert instants == sorted(instants)
        assert row["op"] == span["op"]


def test_the_last_profile_to_end_leaves_no_hook(tmp_path):
    model, call = nn.ReLU(), nn.Module.__call__
    with opscope.profile(model, tmp_path / "outer", threads=2):
        with opscope.profile(model, tmp_path / "inner"):
            model(torch.ones(1 << 20))
        assert hooked().openmp
        model(torch.ones(1 << 20))
    assert hooked() == Hooked(0, 0, 0)
    assert nn.Module.__call__ is call
    assert torch._C._len_torch_dispatch_stack() == 0
    assert len(rows_of(tmp_path / "inner", "aten.relu")) == 2
    assert len(rows_of(tmp_path / "outer", "aten.relu")) == 4


def test_without_hooks_each_op_still_has_its_time(out, planted, monkeypatch, capsys):
    monkeypatch.setenv("OPSCOPE_HOOKS", "off")
    (row,) = time_planted(out, lambda: planted.unbalanced(1, 20_000, 0))
    assert row["region"] is None
    assert row["end_ns"] - row["start_ns"] >= 20_000_000
    (span,) = rows_of(out, "planted.run", "spans")
    assert (span["backend"], span["memory_bytes"]) == ("unseen", None)
    assert "threads cannot be seen" in capsys.readouterr().err
