"""What a dump records, checked against hooks and float64 arithmetic."""

import collections
import dataclasses
import json
import math

import pytest
import torch
from models import LAYERS, TOKENS, assert_clean, column, rows, stored, toy
from torch import nn

import opscope


def test_every_module_has_its_values_and_statistics(out):
    model, seen = toy(), {}
    hooks = [
        module.register_forward_hook(lambda _, __, y, path=path: seen.update({path: y.clone()}))
        for path, module in model.named_modules()
    ]
    model(TOKENS)
    for hook in hooks:
        hook.remove()
    with opscope.dump(model, out, task="all"):
        model(TOKENS)

    run = opscope.load_run(out)
    assert set(column(out, "path")) == set(seen)
    for row in rows(out, role="output"):
        expected = seen[row["path"]].detach()
        assert torch.equal(run.tensor(row["path"]), expected)
        assert (row["dtype"], row["shape"]) == ("float32", list(expected.shape))
        exact = expected.double()
        assert (row["min"], row["max"]) == (exact.min(), exact.max())
        assert row["mean"] == pytest.approx(exact.mean().item(), abs=1e-14)
        assert row["l1_norm"] == pytest.approx(exact.abs().sum().item(), rel=1e-14)
        assert row["l2_norm"] == pytest.approx(exact.norm().item(), rel=1e-14)
    names = {f"{row['path']}.{row['name']}": row for row in rows(out, role="parameter")}
    assert names.keys() == dict(model.named_parameters()).keys()
    assert all(torch.equal(stored(run, row), model.get_parameter(n)) for n, row in names.items())
    assert_clean(out)


def test_a_layer_lists_all_the_parameters_in_it(out):
    model = toy()
    with opscope.dump(model, out, depth="layer"):
        model(TOKENS)
    assert column(out, "path") == LAYERS
    assert column(out, "id") == ["0", "1", "2", "3"]
    names = column(out, "name", "tensors", path="blocks.1", role="parameter")
    assert names == [name for name, _ in model.blocks[1].named_parameters()]


def test_kernels_can_be_replayed_from_what_is_stored(out):
    model = toy()
    with opscope.dump(model, out, task="tensor", depth="kernel"):
        model(TOKENS)
    run = opscope.load_run(out)
    assert column(out, "kernel", path="blocks.0") == [None, "aten.mul", "aten.add"]

    where = {"path": "blocks.1.up", "kernel": "aten.addmm"}
    inputs = [stored(run, row) for row in rows(out, role="input", **where)]
    assert torch.equal(inputs[2], model.blocks[1].up.weight.t())
    assert torch.allclose(torch.addmm(*inputs), run.tensor(**where), atol=1e-6)
    assert run.tensor("blocks.0.act", "input", kernel="aten.relu_").min() < 0
    assert run.tensor("blocks.0.act", "output", kernel="aten.relu_").min() == 0


def test_scalar_arguments_and_source_lines(out):
    model = toy()
    with opscope.dump(model, out, depth="kernel"):
        model(TOKENS)
        model.blocks[0].norm.eps = math.inf
        model(TOKENS)

    def arguments(path, kernel=None):
        return [json.loads(text) for text in column(out, "arguments", path=path, kernel=kernel)]

    assert [found["eps"] for found in arguments("blocks.0.norm")] == [1e-3, "inf"]
    assert arguments("blocks.1")[0] == {"training": True, "scale": 0.5}
    assert arguments("blocks.1", "aten.mul")[0] == {"other": 0.5}
    assert arguments("blocks.1.norm", "aten.native_layer_norm")[0] == {
        "normalized_shape": [8],
        "eps": 1e-3,
    }
    file, line = column(out, "source", path="blocks.1", kernel="aten.mul")[0].rsplit(":", 1)
    with open(file) as source:  # noqa: PTH123
        assert "* scale" in source.readlines()[int(line) - 1]


def test_a_later_write_cannot_alter_what_was_recorded(out):
    model, x = nn.Sequential(nn.Identity(), nn.Identity()), torch.ones(100_000)
    # Through NumPy, so that no version counter sees it.
    model[1].register_forward_pre_hook(lambda _, args: args[0].numpy().put(777, 5))
    with opscope.dump(model, out, task="all"):
        model(x).zero_()
    run = opscope.load_run(out)
    assert (run.tensor("0").sum(), run.tensor("1").sum()) == (100_000, 100_004)
    assert column(out, "max", "tensors", role="output") == [1, 5, 5]


def test_tensors_are_found_in_any_container(out):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        label: str

    class State:
        def __init__(self):
            self.keys, self.itself = [torch.full((1,), 4.0)], None

    Pair = collections.namedtuple("Pair", "low high")

    class Nested(nn.Module):
        def forward(self, batch, extras, *, state):
            return {"pair": Pair(batch.x, extras["a"][1]), "nothing": None}

    model, values = Nested(), [torch.full((1,), float(n)) for n in (1, 2, 3)]
    with opscope.dump(model, out):
        model(Batch(values[0], "hi"), {"a": (values[1], values[2]), "n": 7}, state=State())
    assert [(r["role"], r["index"], r["argument"], r["max"]) for r in rows(out)] == [
        ("input", 0, "batch.x", 1),
        ("input", 1, "extras.a.0", 2),
        ("input", 2, "extras.a.1", 3),
        ("input", 3, "state.keys.0", 4),
        ("output", 0, "pair.low", 1),
        ("output", 1, "pair.high", 3),
    ]
    assert json.loads(column(out, "arguments")[0])["extras.n"] == 7


def test_a_cycle_among_the_arguments_is_cut(out):
    looped = {"x": torch.ones(1)}
    looped |= dict.fromkeys("abcdefghijkl", looped)
    model = nn.Identity()
    with opscope.dump(model, out):
        model(looped)
    assert column(out, "argument", "tensors", role="input") == ["input.x"]


def test_uninitialised_memory_is_not_taken_for_values(out):
    class Filler(nn.Module):
        def forward(self):
            torch.full((4096,), math.nan)  # Leaves NaN for `empty` to find.
            return torch.empty(4096).view(64, 64).fill_(2)

    model = Filler()
    with opscope.dump(model, out, depth="kernel", only="*/aten.[efv][mi][ple]*"):
        model()
    assert [(row["kernel"], row["role"], row["note"], row["max"]) for row in rows(out)] == [
        ("aten.empty", "output", "uninitialised", None),
        ("aten.view", "input", "uninitialised", None),
        ("aten.view", "output", "uninitialised", None),
        ("aten.fill_", "input", "uninitialised", None),
        ("aten.fill_", "output", None, 2),
    ]


def test_a_failing_model_keeps_its_error_and_its_round(out):
    model = toy()
    model.blocks[1].down = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="shapes"), opscope.dump(model, out, depth="kernel"):
        model(TOKENS)
    failed = [(row["path"], row["kernel"]) for row in rows(out, "ops") if row["error"]]
    assert failed[-2:] == [("blocks.1.down", None), ("blocks.1.down", "aten.addmm")]
    assert column(out, "shape", "tensors", path="blocks.1.down", kernel=None)[0] == [2, 3, 16]


def test_nothing_is_left_behind(tmp_path):
    def patchable():
        owners = (nn.Module, torch.autograd, torch.Tensor, torch.UntypedStorage)
        return [dict(vars(owner)) for owner in owners]

    model = toy(width=256)
    model(TOKENS).sum().backward()
    before, state = patchable(), [dict(vars(module)) for module in model.modules()]
    first = opscope.dump(model, tmp_path / "a", depth="kernel", backward=True)
    second = opscope.dump(model, tmp_path / "b", depth="kernel")
    first.__enter__()
    model(TOKENS)
    second.__enter__()
    model(TOKENS).sum().backward()
    first.__exit__(None, None, None)  # Out of order.
    model(TOKENS)
    second.__exit__(None, None, None)

    assert patchable() == before
    assert [vars(module) for module in model.modules()] == state
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not any(torch._C._is_cow_tensor(p) or p._backward_hooks for p in model.parameters())
    for name in "ab":
        assert column(tmp_path / name, "round", "rounds") == [0, 1]
    same = {"round": 0, "phase": "forward"}
    assert column(tmp_path / "a", "kernel", **same) == column(tmp_path / "b", "kernel", **same)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"task": "tensors"},
            'task: "tensors" is not one of statistics, tensor, all; closest is "tensor"',
        ),
        ({"depth": 2}, 'depth: "2" is not one of layer, module, kernel'),
        (
            {"only": "blocks.1.dwon"},
            'only: "blocks.1.dwon" matches no op; closest is "blocks.1.down"',
        ),
        (
            {"only": "*.up", "depth": "layer"},
            'at depth "layer"; "blocks.0.up" needs a greater depth',
        ),
        ({"only": "head#x"}, '"head#x": the call after # is "x"; write it as 3'),
        ({"only": "head@bakward"}, 'closest is "@backward"'),
        ({"only": "re:("}, "not a regular expression"),
        ({"only": []}, "an empty list selects nothing"),
        ({"max_bytes": 0}, "max_bytes: 0 leaves no room"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(out, arguments, message):
    with pytest.raises(opscope.InputError) as caught, opscope.dump(toy(), out, **arguments):
        pass
    assert message in str(caught.value)
    assert not out.exists()


def test_a_buffer_is_blank_until_all_its_slices_are_filled(out):
    class Stacker(nn.Module):
        def forward(self, x):
            buffer = torch.empty(2, 4)
            buffer[0], buffer[1] = x, x
            return buffer.neg()

    model = Stacker()
    with opscope.dump(model, out, only="./aten.copy_,./aten.neg"):
        model(torch.ones(4))
    assert column(out, "max", "tensors", role="input", index=0) == [None, None, 1]
    assert column(out, "max", "tensors", role="output") == [1, 1, -1]
