"""`inspect`, from the command line on a real model and from Python."""

import json
import shlex

import pytest
import torch
from models import LAYERS, TOKENS, column, rows, toy
from torch import nn

import opscope
from opscope.ops import fanout
from opscope.timing import layers
from opscope.values.reading import TensorReader

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_a_real_model_agrees_with_its_hidden_states(cli, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    sentence = "The second act drags, but the ending is worth the wait."
    (tmp_path / "review.txt").write_text(sentence)
    lines = cli("inspect", SST2, "--data", "review.txt").stdout.splitlines()
    with torch.no_grad():
        model = AutoModelForSequenceClassification.from_pretrained(SST2)
        inputs = AutoTokenizer.from_pretrained(SST2)(sentence, return_tensors="pt")
        states = model(**inputs, output_hidden_states=True).hidden_states

    assert lines[3].split() == "layer shape dtype min max norm NaN/Inf time share".split()  # noqa: SIM905
    table = [line.split() for line in lines[5:15]]
    blocks = [f"distilbert.transformer.layer.{n}" for n in range(6)]
    assert [row[0] for row in table] == [
        "distilbert.embeddings",
        *blocks,
        "pre_classifier",
        "dropout",
        "classifier",
    ]
    for row, state in zip(table, states, strict=False):
        assert row[1:3] == ["x".join(map(str, state.shape)), "float32"]
        expected = [state.min().item(), state.max().item(), state.norm().item()]
        assert list(map(float, row[3:6])) == pytest.approx(expected, rel=1e-3)
        assert row[6] == "0/0"

    # The command that it suggests works as printed.
    assert lines[-1].startswith("Next: opscope dump")
    answer = json.loads(cli(*shlex.split(lines[-1])[2:], "--backward", "--json").stdout)
    assert column(answer["folder"], "path", kernel="aten.mm", phase="backward")


def test_a_script(cli, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(1, 1), torch.nn.Tanh())
model[1].weight.data.fill_(2), model[1].bias.data.zero_()
for value in (3.0, -4.0, 3e38):
    model(torch.tensor([value])).backward()
""")
    answer = json.loads(cli("inspect", "--json", "train.py").stdout)
    linear = answer["layers"][1]
    assert (answer["rounds"], linear["min"], linear["max"], linear["inf_count"]) == (3, -8, 6, 1)


def test_time_is_the_layers_own(out, monkeypatch):
    clock = [0]

    def spend(duration_ns):
        clock[0] += duration_ns

    for module in (fanout, layers):
        monkeypatch.setattr(module, "monotonic_ns", lambda: clock[0])
    read = TensorReader.read_at
    monkeypatch.setattr(TensorReader, "read_at", lambda *a: spend(1000) or read(*a))
    model = toy()
    model.blocks[1].up.register_forward_hook(lambda *_: spend(60))
    model.head.register_forward_hook(lambda *_: spend(30))
    model.register_forward_hook(lambda *_: spend(10))

    found = opscope.inspect(model, {"tokens": TOKENS}, out)
    assert [(layer.path, layer.duration_ns, layer.share) for layer in found.layers] == list(
        zip(LAYERS, [0, 0, 60, 30], [0, 0, 0.6, 0.3], strict=True)
    )
    assert "the slowest is blocks.1 (60%). No NaN or Inf." in str(found)


def test_the_model_its_inputs_and_the_seed_are_left_as_they_were(out):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.LazyLinear(2))
    x, seed = torch.tensor([[1.0, 2], [3, 5]]), torch.get_rng_state()
    opscope.inspect(model, x, out)
    assert not model[0].running_mean.any()
    assert torch.equal(torch.get_rng_state(), seed)
    assert {row["round"] for row in rows(out)} == {0}
