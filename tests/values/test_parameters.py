"""A parameter is read and stored once, and again after any update."""

import pytest
import torch
from models import assert_clean, column, payload_bytes
from torch import nn

import opscope
from opscope.kernels import strided

X = torch.ones(1, 300)


def big_linear():
    torch.manual_seed(0)
    return nn.Linear(300, 300, bias=False)


@pytest.mark.parametrize("depth", ["module", "kernel"])
@pytest.mark.parametrize("width", [64, 300])
def test_an_unchanged_or_tied_parameter_is_stored_once(out, depth, width):
    model = nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False))
    model[1].weight = model[0].weight
    with opscope.dump(model, out, task="all", depth=depth), torch.no_grad():
        for _ in range(3):
            model(torch.randn(1, width))
    assert model[0].weight.nbytes < payload_bytes(out) < 1.5 * model[0].weight.nbytes
    run = opscope.load_run(out)
    assert torch.equal(run.tensor("1", "parameter", round=2), model[0].weight)


@pytest.mark.skipif(strided.ISA == "torch", reason="counts calls of the native kernel")
def test_an_unchanged_parameter_is_read_once(out, monkeypatch):
    model, reads, summarise = big_linear(), [], strided.summarise
    monkeypatch.setattr(strided, "summarise", lambda *a: reads.append(a[2:4]) or summarise(*a))
    with opscope.dump(model, out, depth="kernel"), torch.no_grad():
        for _ in range(4):
            model(X)
    assert [strides for shape, strides in reads if shape == (300, 300)] == [(300, 1), (1, 300)]


def optimise(make):
    def update(weight):
        weight.grad = torch.zeros_like(weight)
        weight.grad[7, 11] = 1
        make([weight]).step()

    return update


def poke(tensor):
    tensor[7, 11] += 1


def resize_and_refill(weight):
    values = weight.data + 1
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.data.copy_(values)


UPDATES = {
    "data": lambda weight: poke(weight.data),
    "numpy": lambda weight: poke(weight.detach().numpy()),
    "swap": lambda weight: setattr(weight, "data", weight.data * 2),
    "fused sgd": optimise(lambda ps: torch.optim.SGD(ps, lr=0.1, fused=True)),
    "fused adamw": optimise(lambda ps: torch.optim.AdamW(ps, weight_decay=0, fused=True)),
    "offload": resize_and_refill,
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("memory", ["own", "shared"])
def test_an_update_that_bumps_no_version_is_noticed(out, update, memory):
    if (update, memory) == ("offload", "shared"):
        pytest.skip("shared memory cannot be resized")
    model, weights = big_linear(), []
    if memory == "shared":
        model.share_memory()
    with opscope.dump(model, out, task="all", depth="kernel"), torch.no_grad():
        for round in range(4):
            if round >= 2:
                UPDATES[update](model.weight)
            weights.append(model.weight.clone())
            model(X)
    run = opscope.load_run(out)
    assert len(set(column(out, "checksum", "tensors", role="parameter"))) == 3
    for round, weight in enumerate(weights):
        assert torch.equal(run.tensor("", "parameter", round=round), weight)
        assert torch.equal(run.tensor("", "input", 1, round, "aten.mm"), weight.t())
    assert_clean(out)


def test_a_write_through_an_older_numpy_view_is_noticed(out):
    model = big_linear()
    view = model.weight.detach().numpy()
    with opscope.dump(model, out):
        model(X)
        view[7, 11] = 50
        model(X)
    assert column(out, "max", "tensors", role="parameter")[1] == 50


def test_parameters_that_share_one_buffer_are_each_noticed(out):
    model = nn.Sequential(big_linear(), big_linear())
    flat = torch.zeros(2, 300, 300)
    model[0].weight.data, model[1].weight.data = flat
    with opscope.dump(model, out):
        model(X)
        flat.data[1, 7, 11] = 50
        model(X)
    assert column(out, "max", "tensors", role="parameter") == [0, 0, 0, 50]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(300, 300))),
        lambda weight: weight.data.resize_as_(torch.empty(600, 300)),
        lambda weight: weight.data.set_(weight.untyped_storage(), 0, (600, 300)),
    ],
)
def test_a_watched_parameter_can_still_be_swapped_or_grown(out, change):
    model = big_linear()
    with opscope.dump(model, out, depth="kernel"), torch.no_grad():
        model(X)
        change(model.weight)
        model.weight.data.fill_(2)
        model(X)
    assert column(out, "min", "tensors", role="parameter")[1] == 2
    assert_clean(out)
