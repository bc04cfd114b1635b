"""`opscope inspect` and `opscope show`, on Hugging Face models and on scripts."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import hugging_face

from opscope.cli.main import app

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLE = Path(__file__).parent / "samples" / "v1"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
TRAINING = """
import random, torch
from torch import nn
torch.manual_seed(0), random.seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
model.register_forward_hook(lambda *_: print(random.random()))
optimiser = torch.optim.SGD(model.parameters(), 0.01)
for step in range(100):
    loss = model(torch.randn(5, 4) * (torch.inf if step == 96 else 1)).square().mean()
    loss.backward()
    if loss.isfinite():
        optimiser.step()
    optimiser.zero_grad()
    print(loss.item().hex())
"""


def as_typed(command):
    program, *words = shlex.split(command.removeprefix("Next: "))
    assert program == "opscope"
    return words


def test_a_real_model_agrees_with_its_hidden_states(cli, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    sentence = "The second act drags, but the ending is worth the wait."
    (tmp_path / "review.txt").write_text(sentence)
    text = cli("inspect", SST2, "--data", "review.txt", "-o", "run", env=ONE_THREAD).stdout
    with torch.no_grad():
        model = AutoModelForSequenceClassification.from_pretrained(SST2)
        inputs = AutoTokenizer.from_pretrained(SST2)(sentence, return_tensors="pt")
        states = model(**inputs, output_hidden_states=True).hidden_states

    lines = text.splitlines()
    assert len(lines) < 40
    assert max(len(line) for line in lines if "opscope" not in line) <= 110
    table = [line.split() for line in lines if line.startswith("distilbert.")]
    assert len(table) == len(states)
    for row, state in zip(table, states, strict=True):
        expected = [state.min().item(), state.max().item()]
        assert list(map(float, row[1:3])) == pytest.approx(expected, rel=5e-3)
    assert not any("-" in row for row in table[1:])

    assert cli("show", "run").stdout == text
    assert "aten.addmm" in cli(*as_typed(lines[-1]), "--depth", "kernel").stdout
    assert "distilbert.transformer.layer.5.ffn" in (tmp_path / "run/report.html").read_text()


def test_a_layout_agrees_with_comm_and_every_command_runs(cli, tmp_path, monkeypatch):
    model = hugging_face("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3] *= 1e4
    model.save_pretrained(tmp_path / "my model")
    layout = ["--world-size", "4", "--tensor_model_parallel_size=2", "--use-distributed-optimizer"]
    found = json.loads(cli("inspect", "my model", *layout, "--json", env=ONE_THREAD).stdout)
    generated = cli("comm", "generate", "--hf-config", "my model", *layout, "--json").stdout

    # What belongs to no layer: three reductions for each token's loss, and the gradients' norm.
    beyond = 2 * 3 * 2048 * 4 + 4
    total = sum(collective["bytes"] for collective in json.loads(generated)["collectives"])
    assert sum(layer["sent_bytes"] for layer in found["layers"]) == pytest.approx(
        total - beyond, abs=9
    )
    topics = [finding["topic"] for finding in found["findings"]]
    assert topics == ["outliers", "time", "traffic", "int8", "fp8"]
    assert found["findings"][0]["name"].startswith("model.layers.1.mlp.")
    monkeypatch.chdir(tmp_path)
    for finding in found["findings"]:
        # In this process, or each would spend its time on importing transformers.
        assert app(as_typed(finding["command"]), standalone_mode=False) == 0


def test_a_training_script_computes_what_it_did(cli, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    plain = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    done = cli("inspect", "--world_size", "2", "--frame", "DDP", "-o", "run", "train.py")
    assert done.stdout.startswith(f"{plain}train.py\n")

    found = json.loads(cli("show", "run", "--json").stdout)
    # The first 64 rounds, and then every fourth.
    assert found["rounds"] == 64 + 9
    assert found["findings"][0]["text"].endswith(
        "after round 92, among rounds that were not all read, and is then first seen in module 0; "
        "the model's own input holds some."
    )
    assert [layer["sent_bytes"] for layer in found["layers"]] == [2 * 40, 2 * 16, 0, 2 * 9]
    assert all(layer["backward_ns"] for layer in found["layers"])
    assert "round=96" in cli(*as_typed(found["findings"][0]["command"]), code=1).stdout


def test_weights_that_go_bad_after_the_last_round_read_and_then_ctrl_c(cli, tmp_path):
    (tmp_path / "train.py").write_text("""
import signal, torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
for step in range(67):
    if step == 66:
        model[1].bias.data[0] = torch.nan
    model(torch.ones(2))
signal.default_int_handler(signal.SIGINT, None)
""")
    first = json.loads(cli("inspect", "--json", "train.py", code=130).stdout)["findings"][0]
    assert first["text"].startswith("NaN begins after round 64")
    assert first["name"] == "1"


def test_a_killed_script_says_what_was_not_seen(cli, tmp_path):
    (tmp_path / "serve.py").write_text("""
import os, torch
model = torch.nn.Linear(2, 2)
for _ in range(80):
    model(torch.ones(2))
os._exit(9)
""")
    done = cli("inspect", "serve.py", code=9)
    assert "No NaN or Inf in the rounds that were read." in done.stdout
    assert "the program ended before a call could be repeated" in done.stderr


def test_a_call_that_cannot_be_repeated_keeps_its_values_and_the_exit_code(cli, tmp_path):
    (tmp_path / "serve.py").write_text("""
import sys, threading, torch
class Server(torch.nn.Linear):
    def forward(self, x, lock):
        return super().forward(x)
model = Server(1, 1)
model.weight.data.fill_(2), model.bias.data.zero_()
for value in (3.0, -4.0, 3e38):
    model(torch.tensor([value]), threading.Lock())
sys.exit(7)
""")
    found = json.loads(cli("inspect", "--json", "serve.py", code=7).stdout)
    (layer,) = found["layers"]
    assert (found["rounds"], layer["min"], layer["max"], layer["inf_count"]) == (3, -8, 6, 1)
    assert layer["duration_ns"] > 0
    assert layer["int8_error"] is None
    assert found["notices"][0].endswith("cannot be repeated: its arguments cannot be copied")


def test_a_script_that_never_calls_its_root(cli, tmp_path):
    (tmp_path / "embed.py").write_text("""
import torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
for _ in range(130):
    model[0](torch.randn(2, 4))
""")
    # More threads would add a finding on waiting whenever the machine is busy.
    found = json.loads(cli("inspect", "--json", "embed.py", env=ONE_THREAD).stdout)
    (layer,) = found["layers"]
    assert (found["rounds"], layer["name"]) == (3, "0")
    assert layer["fp8_error"] > 0
    assert all(finding["command"].startswith("opscope show") for finding in found["findings"])


def test_the_page_opens_a_layer_and_links_its_views(cli, tmp_path, browse):
    cli("report", SAMPLE, "-o", "page.html")
    with browse(tmp_path / "page.html") as report:
        assert [row[0] for row in report.rows("Layers")] == ["0", "1"]
        report.row("Layers", "0").locator("button").click()
        assert "aten.addmm" in [row[0] for row in report.rows("Layers")]
        report.click_mark("Bytes sent")
        assert report.selected() == "0"


def test_the_first_version_opens_without_torch(cli, tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/torch.py").write_text("raise SystemExit('torch was imported')")
    no_torch = {"PYTHONPATH": str(tmp_path / "blocked")}

    def shown(*options):
        return json.loads(cli("show", SAMPLE, *options, "--json", env=no_torch).stdout)

    found = shown()
    assert found["findings"][0]["name"] == "0"
    assert [(row["sent_bytes"], row["parts"]) for row in found["layers"]] == [(2 * 72, []), (0, [])]
    assert found["layers"][0]["fp8_error"] > 0
    assert found["layers"][0]["int8_saved_ns"] is not None
    (kernel,) = shown("--only", "*/aten.addmm")["layers"]
    assert (kernel["name"], kernel["max"]) == ("0/aten.addmm", found["layers"][0]["max"])
    assert kernel["duration_ns"] <= found["layers"][0]["duration_ns"]
    cli("report", SAMPLE, "-o", "page.html", env=no_torch)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", SST2, "--world_size", "6", "--pp", "4"], "pp=4 does not divide world_size=6"),
        (["inspect", SST2, "--depth", "op"], '--depth: "op" cannot be used'),
        (["inspect", SST2, "--recipe", "fp8", "--tp", "2"], "--tp cannot be used with --recipe"),
        (["show", SAMPLE, "--only", "0/aten.admm"], 'closest is "0/aten.addmm"'),
    ],
)
def test_bad_input(cli, tmp_path, words, message):
    assert message in cli(*words, code=2).stderr
    assert not (tmp_path / "opscope-runs").exists()
