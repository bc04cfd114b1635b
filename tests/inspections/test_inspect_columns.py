"""Each column of `opscope.inspect`, against an answer that is worked out here."""

import copy
import math
import random
import threading

import numpy as np
import pytest
import torch
from models import LAYERS, TOKENS, hugging_face, toy
from torch import nn

import opscope
from opscope.api.inspections import crowding, reading, savings, session
from opscope.api.inspections.kernel_times import KernelTimes, Spent
from opscope.ops import fanout
from opscope.report.inspection import walk
from opscope.timing import module_timer
from opscope.tuning import clock as tuning_clock
from opscope.tuning import op_times


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(op_times, "_SECONDS", 0)
    monkeypatch.setattr(session, "_MOST_CALLS", 2)
    monkeypatch.setattr(crowding, "threads_are_crowded", lambda: False)
    monkeypatch.setattr(tuning_clock, "is_busy", lambda: False)


def by_name(found):
    return {row.name: row for _, row in walk(found.layers)}


def by_topic(found):
    return {finding.topic: finding for finding in found.findings}


def in_int8(x, weight):
    """Tokens from 0 to 255 with a zero point, and each row of weights from -127 to 127."""
    low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
    step, row_step = (high - low) / 255, weight.abs().amax(-1, True) / 127
    zero = (-low / step).round()
    rounded = (((x / step).round() + zero).clamp(0, 255) - zero) * step
    return rounded @ ((weight / row_step).round() * row_step).T


def in_fp8(x, weight):
    def rounded(tensor):
        scale = 448 / tensor.abs().max()
        return (tensor * scale).to(torch.float8_e4m3fn).float() / scale

    return rounded(x) @ rounded(weight).T


def test_values_outliers_and_errors_of_a_linear_layer(out):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Tanh()).requires_grad_(False), torch.randn(9, 64)
    x[4, 7] = 30
    exact = model[0](x)
    linear, tanh = opscope.inspect(model, x, out).layers

    assert (linear.min, linear.max) == (exact.min().item(), exact.max().item())
    assert linear.outlier_ratio == pytest.approx(30 / x.abs().median().item())
    for error, product in ((linear.int8_error, in_int8), (linear.fp8_error, in_fp8)):
        gap = product(x, model[0].weight) + model[0].bias - exact
        assert error == pytest.approx((gap.norm() / exact.norm()).item(), rel=0.01)
    assert (tanh.int8_error, tanh.int8_saved_ns, tanh.sent_bytes) == (None, None, None)
    assert [(part.name, part.max) for part in tanh.parts] == [("1/aten.tanh", tanh.max)]


def test_a_planted_outlier_is_named_and_its_rules_spare_it(out):
    model = toy(width=32, depth=4)
    model.blocks[2].up.weight.data[5] *= 3000
    found = opscope.inspect(model, {"tokens": TOKENS}, out)

    first = found.findings[0]
    assert (first.topic, first.name) == ("outliers", "blocks.2.up")
    assert by_name(found)["blocks.2"].outlier_ratio > 1000 > 20 > found.layers[2].outlier_ratio
    assert [finding.topic for finding in found.findings][1:3] == ["time", "int8"]

    seen = {}
    for block in model.blocks[1:3]:
        block.up.register_forward_hook(lambda up, args, y: seen.update({up: (*args, y.clone())}))
    with opscope.rules(model, out / "suggested-rules.yaml", out.with_name("ruled")):
        model(TOKENS)
    is_exact = [torch.allclose(y, up.forward(x), atol=1e-4) for up, (x, y) in seen.items()]
    assert is_exact == [False, True]


def test_an_outlier_that_no_gemm_made_is_traced_to_its_source(out):
    class Spike(nn.Module):
        def forward(self, x):
            return x + 1e4 * (torch.arange(x.shape[-1]) == 3)

    torch.manual_seed(0)
    first, second = nn.Sequential(Spike(), nn.Identity()), nn.Sequential(nn.Linear(8, 8))
    found = opscope.inspect(nn.Sequential(first, second), torch.randn(4, 8), out)
    assert found.findings[0].name == "1.0"
    assert found.findings[0].text.endswith("Such values first come out of 0.0.")


def test_nan_comes_first_and_sinks_nothing(out):
    model = toy(depth=3)
    model.blocks[1].down.weight.data[0, 0] = math.nan
    found = opscope.inspect(model, TOKENS, out)
    assert found.findings[0].text == "NaN first appears in blocks.1.down."
    assert [bool(layer.nan_count) for layer in found.layers] == [False, False, True, True, True]
    assert found.layers[1].int8_error > 0
    assert found.layers[3].int8_error is None
    assert "a layer whose values are not finite has no INT8 or FP8 error" in found.notices


def test_a_layer_of_nan_is_not_said_to_be_missing(out):
    model = nn.Linear(2, 2)
    model.weight.data[0] = math.nan
    found = by_topic(opscope.inspect(model, torch.ones(2), out))
    assert found["int8"].text.startswith("No linear layer has finite values")


def test_nan_from_the_code_between_the_layers_is_not_blamed_on_a_layer(out):
    class Logarithm(nn.Sequential):
        def forward(self, x):
            return super().forward(x.log())

    found = opscope.inspect(Logarithm(nn.Linear(2, 2)), -torch.ones(2), out)
    assert found.findings[0].text.endswith("in module 0, which gets it from ./aten.log.")


@pytest.fixture
def spend(monkeypatch):
    """Time passes only by this function, and by the `cost` of each linear layer."""
    clock = [0]

    def spend(duration_ns):
        clock[0] += duration_ns

    def slower_head(self, op, choices, build):
        return dict(zip(choices, (2, 3 if op.path == "head" else 1), strict=True))

    for module in (fanout, module_timer, session):
        monkeypatch.setattr(module, "monotonic_ns", lambda: clock[0])
    monkeypatch.setattr(savings.OpTimer, "times_ns", slower_head)
    monkeypatch.setattr(nn.Linear, "forward", _costing(spend, nn.Linear.forward))
    monkeypatch.setattr(reading, "kernel_times", lambda *_: KernelTimes())
    return spend


def test_time_is_the_layers_own_and_int8_scales_it(out, spend):
    model = toy()
    model.blocks[1].up.cost, model.head.cost = 600, 300
    model.register_forward_hook(lambda *_: spend(100))

    found = opscope.inspect(model, {"tokens": TOKENS}, out)
    assert [layer.path for layer in found.layers] == LAYERS
    assert [layer.duration_ns for layer in found.layers] == [0, 0, 600, 300]
    assert [layer.share for layer in found.layers] == [0, 0, 0.6, 0.3]
    assert [layer.int8_saved_ns for layer in found.layers[2:]] == [300, -150]
    assert by_topic(found)["time"].text.startswith(
        "A call takes 1 µs: 60% in blocks.1, 30% in head, 10% in the model's own code."
    )
    assert "would save 150 ns a call (15%)" in by_topic(found)["int8"].text


def test_int8_shortens_no_wait(out, spend, monkeypatch):
    kernels = KernelTimes({("blocks.1.up", "aten.addmm"): Spent(1000, 900)}, 2, sees_waits=True)
    monkeypatch.setattr(reading, "kernel_times", lambda *_: kernels)
    model = toy()
    model.blocks[1].up.cost = 1000
    block = opscope.inspect(model, TOKENS, out).layers[2]
    assert (block.duration_ns, block.wait_ns, block.int8_saved_ns) == (1000, 900, 50)


def test_no_kernel_outlasts_its_module(out, spend, monkeypatch):
    kernels = KernelTimes({("blocks.1.up", "aten.addmm"): Spent(400)})
    monkeypatch.setattr(reading, "kernel_times", lambda *_: kernels)
    model = toy()
    model.blocks[1].up.cost, model.blocks[1].down.cost = 100, 900
    assert by_name(opscope.inspect(model, TOKENS, out))["blocks.1.up/aten.addmm"].duration_ns == 100


def test_a_slow_block_is_named_among_many(out, spend):
    model = toy(depth=12)
    for block in model.blocks:
        block.up.cost = 100
    model.blocks[7].down.cost = 200
    finding = by_topic(opscope.inspect(model, TOKENS, out))["time"]
    assert finding.name == "blocks.7"
    assert finding.text.endswith("takes 3x as long as its like, most of it in blocks.7.down.")


def test_a_stall_is_blamed_on_no_layer(out, spend, monkeypatch):
    monkeypatch.setattr(session, "_MOST_CALLS", 3)
    model, calls = toy(depth=3), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    for number, block in enumerate(model.blocks):
        block.up.cost = 100
        block.up.register_forward_hook(lambda *_, n=number: spend(9000 * (len(calls) % 3 == n)))
    assert opscope.inspect(model, TOKENS, out).duration_ns == 300


def test_crowded_threads_give_way_to_one_and_the_findings_say_so(out, monkeypatch):
    monkeypatch.setattr(crowding, "threads_are_crowded", lambda: True)
    model, seen, before = nn.Sequential(nn.Linear(2, 2)), [], torch.get_num_threads()
    model.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        found = by_topic(opscope.inspect(model, torch.ones(2), out))
        assert (seen[0], seen[-1], torch.get_num_threads()) == (2, 1, 2)
    finally:
        torch.set_num_threads(before)
    assert found["time"].text.endswith("so these are rough times, on one thread.")
    assert found["int8"].text.endswith("The saving is rough, as the cores were shared.")
    assert found["waiting"].text.startswith("2 threads were slower than one")


def _costing(spend, forward):
    return lambda self, x: spend(getattr(self, "cost", 0)) or forward(self, x)


def test_the_model_its_inputs_and_the_seed_are_left_as_they_were(out):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 2))
    before, x = copy.deepcopy(model.state_dict()), torch.tensor([[-1.0, 2], [3, 5]])
    seed, call = torch.get_rng_state(), nn.Module.__call__
    opscope.inspect(model, x, out)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert (x[0, 0], model.training, nn.Module.__call__) == (-1, True, call)
    assert torch.equal(torch.get_rng_state(), seed)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_cache_in_a_graph_and_other_generators_are_left_too(out):
    from transformers import DynamicCache

    class Decoder(nn.Linear):
        def forward(self, x, cache, lock):
            x += random.random() + np.random.rand()
            return super().forward(cache.update(x, x, 0)[0])

    model, x, cache = Decoder(2, 2), torch.ones(1, 1, 3, 2), DynamicCache()
    cache.update(nn.Linear(2, 2)(x), x, 0)
    random.seed(0), np.random.seed(0)
    opscope.inspect(model, (x, cache, threading.Lock()), out)
    assert (cache.get_seq_length(), x.max()) == (3, 1)
    assert random.random() == random.Random(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_what_cannot_be_had_is_empty_and_explained(out):
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3))
            self.cell = nn.LSTM(8, 8)

        def forward(self, x):
            return self.cell(self.conv(x).mT)[0]

    found = opscope.inspect(Speech(), torch.randn(2, 4, 16), out)
    conv, cell = found.layers
    assert 0 < conv.int8_error < 0.03
    assert (conv.fp8_error, cell.int8_error, cell.int8_saved_ns) == (None, None, None)
    assert '"cell" has no INT8 time, as there is no INT8 kernel for a LSTM' in found.notices
    assert any(notice.startswith("convolutions have no FP8 error") for notice in found.notices)
    assert len(found.findings) >= 3


@pytest.mark.parametrize(
    ("layout", "in_block", "outside"),
    [
        ({"frame": "DDP"}, 2, 2),
        ({"frame": "Megatron", "use-distributed-optimizer": True}, 4 + 2, 4 + 2),
        ({"frame": "FSDP", "global_batch": 12}, 3 * (2 + 2 + 2), 3 * (2 + 2)),
        ({"zero_stage": 2, "global_batch": 12}, 3 * 2 + 2, 3 * 2 + 2),
    ],
)
def test_any_model_sends_its_parameters(out, layout, in_block, outside):
    model = toy()
    found = opscope.inspect(model, TOKENS, out, layout={"world_size": 4} | layout)
    block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
    expected = [160 * outside, block * in_block, block * in_block, 160 * outside]
    assert [layer.sent_bytes for layer in found.layers] == expected
    assert by_name(found)["blocks.1.down"].sent_bytes == (16 * 8 + 8) * in_block
    assert found.numbers["sent_bytes"] == "predicted"


@pytest.mark.parametrize("is_published", [True, False])
def test_a_split_block_sends_its_activations(out, is_published):
    model = hugging_face("gpt2") if is_published else toy(width=16)
    layout = {"world_size": 4, "tp": 2, "pp": 2, "seq_length": 32, "global_batch": 3}
    found = opscope.inspect(model, TOKENS, out, layout=layout)
    # Four all-reduces in each block, and one send from each stage, for each micro-batch.
    activations = 32 * 16 * 2
    blocks = [layer for layer in found.layers if layer.path[-1].isdigit()]
    assert [block.sent_bytes for block in blocks] == [3 * 5 * activations] * 2
    assert any("GPT blocks" in notice for notice in found.notices) != is_published


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"world_size": 6, "tp": 4}, "tp=4 does not divide world_size=6"),
        ({"world_size": 4, "tp": 4}, "tp=4 does not divide num_attention_heads=2"),
        ({"wolrd_size": 4}, "the closest is --world_size"),
        ({"world_size": 2, "num_layers": 4}, "--num_layers is no part of the layout"),
        ({"frame": "DDP"}, "one rank sends nothing"),
        (8, "layout: 8 is not a mapping"),
    ],
)
def test_a_bad_layout_costs_no_run(out, layout, message):
    with pytest.raises(opscope.InputError, match=message):
        opscope.inspect(hugging_face("llama"), TOKENS, out, layout=layout)
    assert not out.exists()


def test_code_between_the_layers_that_multiplies_has_a_row(out):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = nn.Parameter(torch.ones(3, 5)), nn.LayerNorm(5)

        def forward(self, x):
            return self.norm(x @ self.weight)

    found = opscope.inspect(Bare(), torch.ones(2, 3), out, layout={"world_size": 2})
    assert [(row.name, row.sent_bytes) for row in found.layers] == [("norm", 40), (".", 60)]
    assert by_name(found)["./aten.mm"].max == 3
    assert len(found.findings) >= 3


def test_the_advice_for_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = toy(width=32), {"tokens": TOKENS}
    model.head.weight.data[3] *= 1000
    found = opscope.inspect(model, inputs)
    lines = [f.command for f in found.findings if not f.command.startswith("opscope show")]
    assert len(lines) == 3
    for line in lines:
        exec(line, {"opscope": opscope, "model": model, "inputs": inputs})


def test_a_notebook_gets_the_findings_and_a_data_frame(out):
    found = opscope.inspect(toy(), TOKENS, out)
    assert "A call takes" in found._repr_html_()
    assert list(found.to_pandas()["name"]) == LAYERS
    assert "blocks.1.up/aten.addmm" in set(found.to_pandas("kernel")["name"])


def test_only_force_replaces_a_page(out):
    out.mkdir()
    (out / "report.html").write_text("mine")
    with pytest.raises(opscope.InputError, match="exists already"):
        opscope.inspect(toy(), TOKENS, out)
    opscope.inspect(toy(depth=2), TOKENS, out, force=True)
    notes = [out / "profile/notes.txt", out / "profile/spans/notes.txt"]
    for file in notes:
        file.write_text("mine")
    opscope.inspect(toy(depth=1), TOKENS, out, force=True)
    assert [file.read_text() for file in notes] == ["mine", "mine"]
    assert "blocks.1" not in (out / "report.html").read_text()
    assert "blocks.1.up" not in opscope.load_run(out / "profile").table("spans")["path"].to_pylist()
