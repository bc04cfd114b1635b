"""The run folder: what opens it, what protects it, and what survives."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from models import TOKENS, column, rows, toy
from torch import nn

import opscope
from opscope.store import payloads
from opscope.values import rows as row_building

SAMPLE_V1 = Path(__file__).parent / "samples" / "v1"


def record(out, rounds=1, **options):
    model = toy()
    with opscope.dump(model, out, **options):
        results = [model(TOKENS + 0 * n) for n in range(rounds)]
    assert all(torch.equal(result, model(TOKENS)) for result in results)


def test_version_1_opens_whole():
    # A Sequential of one Linear with weight [[1, 2], [3, 4]], on [[1, -1]] and then [[2, 0]].
    # Rank 0 finished; rank 1 was killed after its first round.
    run = opscope.load_run(SAMPLE_V1)
    assert run.manifest["format_version"] == 1
    assert [unit["path"] for unit in run.manifest["model"]] == ["", "0"]
    assert run.tensor("0", round=1).tolist() == [[2, 6]]
    assert run.tensor("0", rank=1).tolist() == [[-1, -1]]
    assert run.tensor("0", kernel="aten.t").tolist() == [[1, 3], [2, 4]]
    assert run.tensor("0", "parameter_grad", phase="backward").tolist() == [[1, -1], [1, -1]]
    weight = rows(SAMPLE_V1, role="parameter")[0]
    assert (weight["name"], weight["mean"], weight["l1_norm"]) == ("weight", 2.5, 10)
    assert column(SAMPLE_V1, "rank", "rounds") == [0, 0, 1]
    assert json.loads(column(SAMPLE_V1, "arguments", path="0")[0])["in_features"] == 2


def test_other_libraries_read_the_files_as_they_are(out):
    record(out, task="all")
    table = pq.read_table(out / "tensors")
    assert table.to_pylist() == opscope.load_run(out).table("tensors").to_pylist()
    (shard,) = out.rglob("*.safetensors")
    (row,) = rows(out, path="head", role="output")
    assert torch.equal(safetensors.torch.load_file(shard)[str(row["payload"])], toy()(TOKENS))


def test_reading_and_help_do_not_import_torch():
    code = f"""
import contextlib, sys, opscope
from opscope.cli.main import app
opscope.load_run({str(SAMPLE_V1)!r}).table("tensors")
for words in (["--help"], ["dump", "--help"], ["show", {str(SAMPLE_V1)!r}]):
    with contextlib.suppress(SystemExit):
        app(words)
before = "torch" in sys.modules
opscope.dump
print(before, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "False True"


def test_a_run_is_replaced_only_by_force_and_nothing_else_ever(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    record(tmp_path, rounds=2, task="all")
    with pytest.raises(opscope.InputError, match="already holds a run"):
        record(tmp_path)
    assert column(tmp_path, "round", "rounds") == [0, 1]
    (tmp_path / "ops" / "notes.txt").write_text("mine too")
    record(tmp_path, force=True)
    assert (tmp_path / "ops" / "notes.txt").read_text() == "mine too"
    assert not list(tmp_path.rglob("*.safetensors"))
    assert column(tmp_path, "round", "rounds") == [0]
    assert (tmp_path / "notes.txt").read_text() == "mine"

    (tmp_path / "other" / "tensors").mkdir(parents=True)
    with pytest.raises(opscope.InputError, match='"tensors" is there and is not part of a run'):
        record(tmp_path / "other", force=True)


def test_module_names_steer_no_file(tmp_path):
    model = nn.Sequential()
    model._modules["../../escaped"] = model._modules[f"{tmp_path}/also"] = nn.Tanh()
    model._modules["/=1+1"] = nn.Tanh()
    with opscope.dump(model, tmp_path / "a" / "run", task="all", format="atb"):
        model(torch.ones(1))
    assert [*tmp_path.iterdir(), *(tmp_path / "a").iterdir()] == [
        tmp_path / "a",
        tmp_path / "a/run",
    ]
    assert opscope.load_run(tmp_path / "a" / "run").tensor("../../escaped").numel() == 1


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.tensor("haed"), 'no tensor has path "haed"; the closest is "head"'),
        (lambda run: run.tensor("head", index=3), 'no tensor of "head" has index "3"'),
        (lambda run: run.tensor("head", round=9), "rank 0 recorded nothing in round 9"),
        (lambda run: run.tensor("head"), 'were not stored; record with task="tensor"'),
        (lambda run: run.table("tensor"), 'no table "tensor"; use one of tensors, ops'),
    ],
)
def test_asking_for_what_is_not_there(out, ask, message):
    record(out)
    with pytest.raises(opscope.InputError, match=message):
        ask(opscope.load_run(out))


def test_damaged_foreign_and_newer_runs(out):
    with pytest.raises(opscope.InputError, match="it does not exist"):
        opscope.load_run(out)
    shutil.copytree(SAMPLE_V1, out)
    for shard in out.rglob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:20])
    with pytest.raises(opscope.InputError, match="missing or damaged"):
        opscope.load_run(out).tensor("0")
    (out / "ops" / "rank-0.parquet").write_bytes(b"PAR1")
    with pytest.raises(opscope.InputError, match=r"rank-0\.parquet: damaged"):
        opscope.load_run(out).table("ops")
    (out / "manifest.json").write_text('{"format": "opscope-run", "format_version": 99}')
    with pytest.raises(opscope.InputError, match=r"format version 99.*upgrade opscope"):
        opscope.load_run(out)


def test_a_stream_cut_anywhere_gives_whole_rounds(tmp_path, out):
    model = toy()
    with opscope.dump(model, tmp_path / "live", depth="layer"):
        for _ in range(3):
            model(TOKENS)
        shutil.copytree(tmp_path / "live", out)
    stream = out / "ops" / "rank-0.arrows"
    whole, counts = stream.read_bytes(), set()
    for size in [*range(0, len(whole), 97), len(whole)]:
        stream.write_bytes(whole[:size])
        counts.add(opscope.load_run(out).table("ops").num_rows)
    assert counts == {0, 4, 8, 12}


def assert_stopped(out, capsys, reason):
    (notice,) = opscope.load_run(out).notices
    assert notice.startswith(f"recording stopped: {reason}")
    assert capsys.readouterr().err == f"opscope: {notice}\n"
    rounds = column(out, "round", "rounds")
    assert rounds == list(range(len(rounds))) != []
    assert len(rows(out)) == len(rounds) * len(rows(out, round=0))
    return len(rounds)


def test_the_size_cap_stops_the_recording_and_not_the_model(out, capsys):
    record(out, rounds=20, task="all", max_bytes=200_000)
    last = assert_stopped(out, capsys, "the run reached its size cap of 200 kB") - 1
    assert torch.equal(opscope.load_run(out).tensor("head", round=last), toy()(TOKENS))
    assert sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) < 200_000


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    yield tmp_path
    subprocess.run(["umount", "-l", tmp_path], check=True)


@pytest.mark.parametrize("task", ["statistics", "all"])
def test_a_full_disk(small_disk, capsys, task):
    record(small_disk / "run", rounds=40, task=task)
    assert_stopped(small_disk / "run", capsys, "the disk is full")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(row_building, "statistics"), (payloads._Shard, "write"), (payloads._Shard, "add")],
)
def test_a_fault_in_opscope(out, capsys, monkeypatch, owner, name):
    model = toy()
    expected = model(TOKENS)
    with opscope.dump(model, out, task="all", depth="kernel"):
        model(TOKENS)
        monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
        assert torch.equal(model(TOKENS), expected)
        assert torch.equal(model(TOKENS), expected)
    assert assert_stopped(out, capsys, "a fault in opscope, ZeroDivisionError") == 1
