"""`opscope dump --until-nan` on unmodified programs."""

import json
import subprocess
import sys

import torch

import opscope

TRAINING = """
import os, sys, torch
from torch import nn

class Act(nn.Module):
    gain = 1.0
    def forward(self, x):
        return (x * self.gain).exp().clamp(max=2)

torch.manual_seed(0)
rank, steps = int(os.environ.get("RANK", 0)), int(sys.argv[1])
model = net = nn.Sequential(nn.Linear(4, 4), Act(), nn.Linear(4, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
data = torch.utils.data.TensorDataset(torch.randn(4, 4).repeat(steps, 1))
for step, (x,) in enumerate(torch.utils.data.DataLoader(data, 4, num_workers=int(not rank))):
    net[1].gain = 2.0 ** step if rank == int(sys.argv[2]) else 1.0
    nn.MSELoss()(model(x), x[:, :1]).backward()
    optimizer.step()
    optimizer.zero_grad()
print("finished")
"""


def test_a_script_is_stopped_and_show_repeats_the_answer(cli, tmp_path, out):
    (tmp_path / "train.py").write_text(TRAINING)
    done = cli("dump", "--until-nan", "-o", out, "train.py", 20, 0, code=1)
    lines = done.stdout.splitlines()
    assert done.stderr == ""
    assert lines[:2] == ["+Inf was first made by 1/aten.exp@round=7", "  forward, round 7, rank 0"]
    assert lines[2].endswith("train.py:8")
    assert len(lines) <= 24
    assert cli("show", out).stdout == done.stdout
    assert json.loads(cli("show", out, "--json").stdout)["origin"]["kernel"] == "aten.exp"
    assert "input 0 self" in cli(*lines[-1].split()[2:]).stdout
    assert opscope.load_run(out).tensor("1", "input", kernel="aten.exp", round=7).max() > 88


def test_a_clean_run_and_refused_options(cli, tmp_path, out):
    (tmp_path / "train.py").write_text(TRAINING)
    done = cli("dump", "--until-nan", "--json", "-o", out, "train.py", 3, 0)
    answer = json.loads(done.stdout)
    assert (answer["origin"], answer["rounds"], done.stderr) == (None, 3, "finished\n")
    assert cli("show", out).stdout == "No NaN or Inf in 3 rounds.\n"

    refused = cli("dump", "--until-nan", "--depth", "kernel", "train.py", code=2)
    assert "--depth cannot be used with --until-nan" in refused.stderr
    (tmp_path / "idle.py").write_text("")
    assert "Nothing was checked" in cli("dump", "--until-nan", "idle.py", code=2).stdout


def test_the_rank_that_made_it_is_named(tmp_path, out):
    (tmp_path / "train.py").write_text(TRAINING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = ["-m", "opscope", "dump", "--until-nan", "--json", "-o", out, "train.py", "20", "1"]
    done = subprocess.run(
        [*launcher, *local, *words], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1, done.stderr
    answer = json.loads(done.stdout)
    assert (answer["origin"]["name"], answer["others"]) == ("1/aten.exp@round=7@rank=1", [])
    values = opscope.load_run(out).tensor("1", "input", kernel="aten.exp", round=7, rank=1)
    assert torch.isfinite(values).all()
