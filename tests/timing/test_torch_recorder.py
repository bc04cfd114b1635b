"""What `opscope.profile` records, against the dump, torch's own counters and arithmetic."""

import json
import threading
import time
from collections import Counter

import pytest
import torch
from models import LAYERS, TOKENS, hugging_face, toy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opscope
from opscope.timing.pytorch import devices, profiler, signatures

IDENTITY = ("path", "kernel", "phase", "round", "call")


def table(out, name):
    return opscope.load_run(out).table(name).to_pylist()


def ops(out, inside=True):
    spans = [span for span in table(out, "spans") if span["state"] == "ran"]
    return [span for span in spans if span["layer"].startswith("(") != inside]


def identities(rows):
    return [tuple(row[name] for name in IDENTITY) for row in rows if row["kernel"]]


def settings(out):
    return [json.loads(row["settings"]) | {"stage": row["stage"]} for row in table(out, "rounds")]


def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(TOKENS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_dump_outside", [True, False])
def test_kernels_have_the_names_and_shapes_of_a_dump(tmp_path, grad_mode, is_dump_outside):
    model = hugging_face("llama")
    dump = opscope.dump(model, tmp_path / "dump", depth="kernel")
    profile = opscope.profile(model, tmp_path / "profile")
    outer, inner = (dump, profile) if is_dump_outside else (profile, dump)
    with grad_mode(), outer, inner:
        model(TOKENS)
    spans = ops(tmp_path / "profile")
    assert identities(spans) == identities(table(tmp_path / "dump", "ops"))
    assert identities(table(tmp_path / "profile", "timings"))[0] == identities(spans)[0]

    first = [
        t for t in table(tmp_path / "dump", "tensors") if t["role"] == "output" and not t["index"]
    ]
    dumped = {i: (t["shape"], t["dtype"]) for t in first for i in identities([t])}
    timed = {i: s for s in spans for i in identities([s]) if i in dumped}
    assert len(timed) > 50
    assert dumped == {i: (s["output_shapes"][0], s["output_dtypes"][0]) for i, s in timed.items()}


def test_another_modes_time_is_not_booked_to_ops(out):
    class Slow(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            time.sleep(0.2)
            return func(*args, **(kwargs or {}))

    model, x = nn.ReLU(), torch.ones(2)
    with Slow(), opscope.profile(model, out):
        model(x)
    (span,) = ops(out)
    assert span["end_ns"] - span["start_ns"] < 0.1e9


def test_training_is_bit_identical_and_all_of_it_is_timed(out):
    expected, model = train(toy()), toy()
    with opscope.profile(model, out):
        found = train(model)
    assert all(torch.equal(found[name], value) for name, value in expected.items())

    backward = [s for s in ops(out) if s["phase"] == "backward" and s["round"] == 1]
    assert list(dict.fromkeys(s["layer"] for s in backward)) == LAYERS[::-1]
    assert Counter(s["path"] for s in backward if s["kernel"] == "aten.mm")["blocks.1.up"] == 2
    outside = {(s["layer"], s["kernel"], s["phase"]) for s in ops(out, inside=False)}
    assert {
        ("(outside)", "aten.mean", "forward"),
        ("(outside)", "aten.div", "backward"),
        ("(optimizer)", "aten.addcdiv_", "forward"),
    } <= outside

    spans = table(out, "spans")
    assert len({s["op"] for s in spans}) == len(spans)
    assert len(set(identities(spans))) == len(identities(spans))
    for op in ops(out) + ops(out, inside=False):
        alike = [s for s in spans if (s["round"], s["phase"]) == (op["round"], op["phase"])]
        rounds = [s for s in alike if s["state"] == "round"]
        assert (
            sum(r["start_ns"] <= op["start_ns"] <= op["end_ns"] <= r["end_ns"] for r in rounds) == 1
        )


def test_autocast_gives_the_same_bits(out):
    model = hugging_face("gpt2")
    with torch.inference_mode(), torch.autocast("cpu"):
        expected = model(TOKENS).logits
        with opscope.profile(model, out):
            assert torch.equal(model(TOKENS).logits, expected)
    assert {s["output_dtypes"][0] for s in ops(out) if s["kernel"] == "aten.addmm"} == {"bfloat16"}


def test_a_checkpoints_second_forward_is_recompute(out):
    model = toy()
    with opscope.profile(model, out):
        checkpoint(model, TOKENS, use_reentrant=False).sum().backward()
    phases = [
        s["phase"] for s in ops(out) if (s["path"], s["kernel"]) == ("blocks.0.up", "aten.addmm")
    ]
    assert phases == ["forward", "recompute"]


def test_flops_and_bytes(out):
    model = toy()
    with FlopCounterMode(display=False) as counter:
        model(TOKENS).sum().backward()
    with opscope.profile(model, out):
        model(TOKENS).sum().backward()
    products = [s for s in ops(out) if s["kernel"] in ("aten.mm", "aten.addmm")]
    assert sum(s["flops"] for s in products) == counter.get_total_flops()

    costs = {
        (s["path"], s["kernel"]): (s["flops"], s["moved_bytes"])
        for s in ops(out)[:40]
        if s["phase"] == "forward"
    }
    assert costs["blocks.0.up", "aten.addmm"] == (2 * 6 * 8 * 16, 4 * (16 + 48 + 128 + 96))
    assert costs["blocks.0.up", "aten.t"] == costs["head", "aten._unsafe_view"] == (0, 0)
    assert costs["blocks.0.act", "aten.relu_"] == (96, 2 * 4 * 96)
    assert costs["word_embedding", "aten.embedding"] == (None, 8 * 6 + 2 * 4 * 48)


def test_memory_is_the_peak_above_the_start_of_the_round(out):
    class Wide(nn.Module):
        def forward(self, x):
            return x.repeat(64).sum()

    model, x = nn.Sequential(nn.Tanh(), Wide(), nn.Tanh()), torch.ones(4096)
    with opscope.profile(model, out, threads=1):
        model(x)
    peaks = {span["layer"]: span["memory_bytes"] for span in ops(out)}
    assert peaks == pytest.approx({"0": x.nbytes, "1": 65 * x.nbytes, "2": 0}, abs=64)


def test_generation_marks_the_first_round_of_each_stage(out, tmp_path):
    model = hugging_face("llama")
    with opscope.profile(model, out):
        model.generate(TOKENS, max_new_tokens=3, do_sample=False)
    found = [(s["stage"], s["tokens"], s["warm_up"]) for s in settings(out)]
    assert found == [("prefill", 6, True), ("decode", 2, True), ("decode", 2, False)]
    with opscope.profile(model, tmp_path / "told", warm_up=0):
        model(TOKENS)
    assert [s["warm_up"] for s in settings(tmp_path / "told")] == [False]


@pytest.mark.parametrize(
    ("only", "is_wanted"),
    [
        ("blocks.1", lambda s: s["layer"] == "blocks.1"),
        ("(optimizer)", lambda s: s["layer"] == "(optimizer)"),
        ("(outside)/div", lambda s: (s["layer"], s["kernel"]) == ("(outside)", "aten.div")),
        ("*/aten.addmm", lambda s: s["kernel"] == "aten.addmm"),
        (
            "head/aten.t#1@backward",
            lambda s: (
                (s["path"], s["kernel"], s["call"], s["phase"]) == ("head", "aten.t", 1, "backward")
            ),
        ),
    ],
)
def test_only_keeps_the_same_rows(tmp_path, only, is_wanted):
    for name, names in (("all", None), ("some", only)):
        model = toy()
        with opscope.profile(model, tmp_path / name, only=names):
            train(model)
    expected = identities(filter(is_wanted, table(tmp_path / "all", "spans")))
    assert expected
    assert identities(table(tmp_path / "some", "spans")) == expected
    assert set(identities(table(tmp_path / "some", "timings"))) == set(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "blocks.7"}, 'only: "blocks.7" matches no op; closest is "blocks.'),
        ({"threads": 0}, "threads: 0 cannot be used; give a whole number from 1 up"),
        ({"threads": 10**10}, "threads: 10000000000 is too many; give at most 1024"),
        ({"warm_up": "1"}, "warm_up: '1' cannot be used"),
    ],
)
def test_bad_arguments_cost_no_run(out, options, message):
    with pytest.raises(opscope.InputError, match=message), opscope.profile(toy(), out, **options):
        pass
    assert not out.exists()


def test_a_long_round_is_written_as_it_runs(out, monkeypatch):
    monkeypatch.setattr(profiler, "TAPE_ROWS", 16)
    monkeypatch.setattr(signatures, "MAX_SIGNATURES", 8)
    written = []

    class Long(nn.Module):
        def forward(self, inputs):
            for x in inputs:
                x.neg()
            written.append(len(table(out, "timings")))

    model, inputs = Long(), [torch.ones(n % 50) for n in range(200)]
    with opscope.profile(model, out):
        model(inputs)
    assert written == [192]
    found = [(s["call"], s["node"], s["input_shapes"]) for s in ops(out)]
    assert found == [(n, n, [[n % 50]]) for n in range(200)]


def test_each_calling_thread_has_its_own_rounds(out):
    model = toy()
    with opscope.profile(model, out):
        threads = [
            threading.Thread(target=lambda: model(TOKENS).sum().backward()) for _ in range(3)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    forward = [s for s in ops(out) if s["phase"] == "forward"]
    by_round = [[s["name"] for s in forward if s["round"] == n] for n in range(3)]
    assert by_round[0] == by_round[1] == by_round[2] != []
    assert {s["round"] for s in ops(out) if s["phase"] == "backward"} == {0, 1, 2}


def test_a_compiled_module_is_timed_whole(out):
    model = toy()
    model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager")
    with opscope.profile(model, out):
        train(model)
    found = [s for s in ops(out) if s["layer"] == "blocks.1" and s["round"] == 1]
    whole = [(s["path"], s["phase"], s["output_shapes"][0]) for s in found if s["kernel"] is None]
    assert whole == [("blocks.1", "forward", [2, 3, 8]), ("blocks.1", "backward", [8])]
    assert not [s for s in found if s["kernel"] in ("aten.mm", "aten.addmm")]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_fused_layer_keeps_its_fast_path(out):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 16)
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with opscope.profile(model, out):
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)
    found = [(s["kernel"], s["input_shapes"][0]) for s in ops(out) if s["layer"] == "layers.1"]
    assert found == [("aten._transformer_encoder_layer_fwd", None)]  # Nested, so of no one shape.


def test_an_error_in_a_kernel_is_the_users_own(out):
    model = toy()
    with opscope.profile(model, out):
        with pytest.raises(IndexError):
            model(TOKENS + 100)
        model(TOKENS)
    assert [s["round"] for s in ops(out) if s["kernel"] == "aten.embedding"] == [1]


def test_a_full_run_stops_the_recording_and_not_the_model(out, monkeypatch, capsys):
    monkeypatch.setattr(profiler, "TAPE_ROWS", 16)
    expected, model = train(toy()), toy()
    with opscope.profile(model, out, max_bytes=20_000):
        assert torch.equal(train(model)["head.weight"], expected["head.weight"])
    assert "reached its size cap" in capsys.readouterr().err
    assert ops(out)


def test_an_accelerator_is_timed_by_events_and_waited_for_once(out, monkeypatch):
    """The meta device stands in for one, with a clock that moves a millisecond an event."""
    log = []

    class Event:
        def __init__(self, device):
            log.append("stamp")
            self.milliseconds = log.count("stamp")

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, later):
            return later.milliseconds - self.milliseconds

    monkeypatch.setattr(devices, "stamp", Event)
    for module in (devices, profiler):
        monkeypatch.setattr(module, "is_accelerator", lambda device: device == "meta")
    model, tokens = toy().to("meta"), TOKENS.to("meta")
    with opscope.profile(model, out), torch.no_grad():
        model(tokens)
    spans = ops(out)
    assert {(s["backend"], s["end_ns"] - s["start_ns"]) for s in spans} == {("meta", 10**6)}
    assert [t["end_ns"] for t in table(out, "timings")] == [s["end_ns"] for s in spans]
    assert log.index("wait") == 2 * len(spans) + 1
    assert spans[0]["memory_bytes"] == 4 * 6 * 8


def test_a_fresh_cache_is_prefill_in_a_dump_and_in_a_profile(tmp_path):
    from transformers import DynamicCache

    model = hugging_face("llama")
    for record in (opscope.dump, opscope.profile):
        cache = DynamicCache()  # It has no layers until the model has run.
        with record(model, tmp_path / record.__name__) as folder, torch.no_grad():
            found = model(TOKENS, past_key_values=cache).logits
            model(TOKENS[:, :1], past_key_values=cache)
        assert torch.equal(found, model(TOKENS).logits)
        assert opscope.load_run(folder).notices == []
        assert [row["stage"] for row in table(folder, "rounds")] == ["prefill", "decode"]


def test_a_filter_that_took_nothing_is_not_put_down_to_fusing(out):
    model = toy()
    with opscope.profile(model, out, only="*/aten.convolution"):
        model(TOKENS)
    assert opscope.load_run(out).summary().startswith("No op was recorded.")


def test_time_in_no_kernel_is_placed_and_compared(tmp_path):
    model = toy()
    for name, seconds in (("quick", 0), ("slow", 0.1)):
        hook = model.blocks[1].down.register_forward_pre_hook(lambda *_, s=seconds: time.sleep(s))
        with opscope.profile(model, tmp_path / name, threads=1), torch.no_grad():
            for _ in range(8):
                model(TOKENS)
        hook.remove()
    said = "ms in no kernel, between blocks.1.act/aten.relu_ and blocks.1.down/aten.view#0."
    assert said in opscope.load_run(tmp_path / "slow").summary()
    (section,) = opscope.diff(tmp_path / "quick", tmp_path / "slow").sections
    assert section.between_ops.change_ns > 0.05e9
