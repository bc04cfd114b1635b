import csv
import json
import os
import pty
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import IDS, lively, recorded, scaled, twin
from models import TOKENS, toy
from safetensors.torch import save_file

TESTS = {"PYTHONPATH": str(Path(__file__).parents[1])}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def pair(tmp_path):
    model = toy()
    recorded(tmp_path / "a", model, TOKENS, settings={"task": "tensor"})
    recorded(
        tmp_path / "b", scaled(twin(model), "blocks.1.up"), TOKENS, settings={"task": "tensor"}
    )


@pytest.fixture
def checkpoint(tmp_path):
    lively("llama").save_pretrained(tmp_path / "llama")
    save_file({"input_ids": IDS}, tmp_path / "ids.safetensors")
    return ["--model", "llama", "--data", "ids.safetensors"]


def test_the_answer_comes_first_and_its_next_command_works(cli, pair):
    assert cli("diff", "a", "a").stdout.startswith("identical")
    lines = cli("diff", "a", "b", code=1).stdout.splitlines()
    assert lines[0].startswith("fault: blocks.1.up (Linear)")
    assert len(lines) <= 24
    assert "blocks.1.up" in cli(*shlex.split(lines[-1])[2:]).stdout


def test_json_and_saved_files(cli, pair, tmp_path):
    answer = json.loads(cli("diff", "a", "b", "--json", "-o", "saved", code=1).stdout)
    assert (answer["verdict"], answer["culprit"]) == ("fault", "blocks.1.up")
    assert answer["finding"]["error"] == pytest.approx(0.03)
    saved = json.loads((tmp_path / "saved" / "diff.json").read_text())
    assert (saved["format_version"], saved["finding"]) == (1, answer["finding"])
    with (tmp_path / "saved" / "table.csv").open() as table:
        assert len(list(csv.DictReader(table))) == saved["compared"]
    sample = json.loads((Path(__file__).parents[1] / "store/samples/v1/diff.json").read_text())
    for then, now in ((sample, saved), *((sample[k], saved[k]) for k in ("finding", "unmatched"))):
        assert then.keys() <= now.keys()
    assert sample["rows"][0].keys() <= saved["rows"][0].keys()
    assert "--force" in cli("diff", "a", "b", "-o", "saved", code=2).stderr


def test_names_stay_text(cli, tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        np.savez(tmp_path / name, **{"=cmd()\x1b[2J": np.full(4, value, "f4")})
    assert "\x1b" not in cli("diff", "a.npz", "b.npz", "-o", "t.csv", code=1).stdout
    with (tmp_path / "t.csv").open() as table:
        assert next(csv.DictReader(table))["path"].startswith("'=")


def test_reading_runs_needs_no_torch(pair, tmp_path):
    code = "import opscope, sys; print(opscope.diff('a', 'b').verdict, 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["fault", "False"], done.stderr


def test_a_terminal_gets_a_progress_bar(pair, tmp_path):
    code = (
        "import opscope, opscope.report.progress as p; p._PATIENCE_S = -1; opscope.diff('a', 'b')"
    )
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=terminal, env=environment, check=True
    )
    assert b"Comparing" in os.read(screen, 1 << 16)


@pytest.mark.parametrize(
    "change",
    [
        ["--candidate-dtype", "bf16", "--backward"],
        ["--candidate-attention", "eager", "--generate", "3"],
    ],
)
def test_a_model_against_its_variant(cli, checkpoint, change):
    answer = json.loads(cli("diff", *checkpoint, *change, "--json").stdout)
    assert (answer["verdict"], answer["rerun"]) == ("rounding", "model")


def test_another_checkpoint(cli, checkpoint, tmp_path):
    model = lively("llama")
    model.get_submodule(UP).weight.data *= 1.05
    model.save_pretrained(tmp_path / "other")
    done = cli(
        "diff", *checkpoint, "--candidate-model", "other", "--candidate-dtype", "bf16", code=1
    )
    assert done.stdout.startswith(f"fault: {UP}@round=0 ")


def test_replay_by_name(cli, checkpoint, tmp_path):
    model = lively("llama")
    candidate = scaled(twin(model, torch.bfloat16), UP)
    recorded(tmp_path / "a", model, IDS)
    recorded(tmp_path / "b", candidate, IDS, settings={"task": "tensor"})
    assert "--replay" in cli("diff", "a", "b", code=1).stdout.splitlines()[-1]
    assert cli("diff", "a", "b", "--replay", "llama", code=1).stdout.startswith(f"fault: {UP} ")


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_the_command_that_settles_it_does(cli, tmp_path, task):
    script = """
        import sys, torch, faults
        model = faults.lively("llama")
        if sys.argv[1] == "bad":
            model = faults.scaled(model.bfloat16(), "model.layers.1.mlp.up_proj")
        model(faults.IDS)
    """
    (tmp_path / "run.py").write_text(textwrap.dedent(script))
    for name in ("good", "bad"):
        cli("dump", "--task", task, "-o", name, "run.py", name, env=TESTS)
    answer = json.loads(cli("diff", "good", "bad", "--json", code=1).stdout)
    assert (answer["verdict"], answer["culprit"]) == ("differs", None)
    *dumps, last = (shlex.split(command)[1:] for command in answer["settle_with"].split("&&"))
    for command in dumps:
        cli(*command, env=TESTS)
    assert json.loads(cli(*last, "--json", code=1).stdout)["culprit"] == UP


def test_tensor_parallel_shards_against_one_process(cli, tmp_path):
    script = """
        import torch, opscope, faults, models
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import *

        mesh = init_device_mesh("cpu", (2,))
        for name in ("local", "dtensor", "scaled", "weight"):
            model = models.toy()
            for block in model.blocks:
                block.act.inplace = False
                column = ColwiseParallel(use_local_output=name != "dtensor")
                parallelize_module(block, mesh, {"up": column, "down": RowwiseParallel()})
            if mesh.get_rank() == 1 and name == "scaled":
                faults.scaled(model, "blocks.1.act")
            if mesh.get_rank() == 1 and name == "weight":
                model.blocks[1].down.weight.to_local().data.mul_(1.05)
            with opscope.dump(model, name, task="tensor", backward=True):
                model(models.TOKENS).square().sum().backward()
    """
    (tmp_path / "run.py").write_text(textwrap.dedent(script))
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launch, "run.py"], cwd=tmp_path, env=os.environ | TESTS, check=True, timeout=200
    )

    import opscope

    model = toy()
    with opscope.dump(model, tmp_path / "one", task="tensor", backward=True):
        model(TOKENS).square().sum().backward()
    for replay in (None, model):
        for name in ("local", "dtensor"):
            found = opscope.diff(tmp_path / "one", tmp_path / name, replay=replay)
            assert found.verdict == "rounding", found
            assert found.unmatched["reference"] == []
        for name, path in (("scaled", "blocks.1.act"), ("weight", "blocks.1.down")):
            found = opscope.diff(tmp_path / "one", tmp_path / name, replay=replay)
            assert (found.culprit, found.finding.rank) == (path, 1), found


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "give two runs"),
        (["a", "nowhere"], "nowhere: not a run"),
        (["a", "b", "--candidate-dtype", "bf16"], "--candidate-dtype is for --model"),
        (["a", "b", "--dtype", "bf16"], "--dtype is for --model or --replay"),
        (["a", "b", "--names", "map.json"], 'map.json:2: "head" is null; write text'),
        (["--model", "x"], "add --candidate-dtype"),
        (["--model", "x", "--candidate-dtype", "bf17"], '--candidate-dtype "bf17" is not a dtype'),
    ],
)
def test_bad_input(cli, pair, tmp_path, arguments, message):
    (tmp_path / "map.json").write_text('{\n"head": null}')
    assert message in cli("diff", *arguments, code=2).stderr


def test_the_next_command_dumps_the_candidates_attention(cli, checkpoint):
    last = cli("diff", *checkpoint, "--candidate-attention", "eager").stdout.splitlines()[-1]
    cli(*shlex.split(last)[2:], "--depth", "kernel", "-o", "eager")
    assert "aten._softmax" in cli("show", "eager", "--only", "*/aten._softmax").stdout
