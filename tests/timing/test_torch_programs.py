"""Profiles of unmodified programs, however they end."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from models import hugging_face
from safetensors.torch import save_file

import opscope
from opscope.api.running.options import Options
from opscope.api.running.targets import record
from opscope.inputs.model_request import ModelRequest

SCRIPT = """
import os, signal, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
def run(times):
    for _ in range(times):
        model(torch.ones(2, 4)).sum().backward()
run(2)
"""


def rounds_by_rank(out):
    rows = opscope.load_run(out).table("timings").to_pylist()
    return sorted((row["rank"], row["round"]) for row in rows if row["kernel"] == "aten.addmm")


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 128 + signal.SIGKILL),
        ("model[1].forward = lambda x: signal.raise_signal(signal.SIGINT); run(1)", 130),
    ],
)
def test_a_sudden_end_leaves_the_finished_rounds(cli, tmp_path, out, ending, code):
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    done = cli("profile", "-o", out, "--by", "kind", "train.py", code=code)
    assert rounds_by_rank(out)[:2] == [(0, 0), (0, 1)]
    assert "aten.addmm" in done.stdout


def test_a_forked_child_is_a_rank_of_its_own(cli, tmp_path, out):
    ending = "if not os.fork():\n    model(torch.ones(2, 4))\n    os._exit(0)\nos.wait()\nrun(2)"
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    done = cli("profile", "-o", out, "--threads", "2", "train.py")
    assert rounds_by_rank(out) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 2)]
    assert "the program set its own thread count; 2 is used instead" in done.stderr


def test_the_ranks_of_a_launch_share_a_run(tmp_path, out):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *local, "-m", "opscope", "profile", "-o", out, "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=200)
    assert rounds_by_rank(out) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_named_model_runs_its_warm_up_and_then_its_rounds(tmp_path, out):
    hugging_face("llama").save_pretrained(tmp_path / "model")
    save_file({"input_ids": torch.tensor([[1, 5, 7]])}, tmp_path / "data.safetensors")
    request = ModelRequest(str(tmp_path / "model"), data=tmp_path / "data.safetensors")
    options = Options(kind="profile", warm_up=2, rounds=3, threads=1, backward=True)
    assert record(request, out, options, force=False).exit_code == 0
    run = opscope.load_run(out)
    settings = [json.loads(text) for text in run.table("rounds")["settings"].to_pylist()]
    assert [(s["warm_up"], s["threads"]) for s in settings] == [(True, 1)] * 2 + [(False, 1)] * 3
    assert set(run.table("timings")["phase"].to_pylist()) == {"forward", "backward"}


def test_the_size_cap_has_the_flag_that_its_notice_names(cli, tmp_path, out):
    (tmp_path / "train.py").write_text(SCRIPT + "run(200)")
    assert "raise --max-size" in cli("profile", "-o", out, "--max-size", "50kB", "train.py").stderr
    assert 0 < len(rounds_by_rank(out)) < 200
