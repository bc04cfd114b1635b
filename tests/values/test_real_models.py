"""The ordinary things that break such tools. Results must stay bit-identical through them all."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import TOKENS, assert_clean, column, hugging_face, rows, toy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import opscope

EVERYTHING = {"task": "all", "depth": "kernel", "backward": True}


def identities(out):
    keys = ("path", "kernel", "phase", "round", "call", "rank")
    return [tuple(row[key] for key in keys) for row in rows(out, "ops")]


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("setup", ["plain", "autocast", "checkpoint", "reentrant"])
def test_training_is_bit_identical(out, family, setup):
    def train(watching):
        model = hugging_face(family).train()
        if setup in ("checkpoint", "reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": setup == "reentrant"})
        optimiser, results = torch.optim.AdamW(model.parameters(), fused=True), []
        with watching(model):
            for _ in range(2):
                optimiser.zero_grad()
                with torch.autocast("cpu", enabled=setup == "autocast"):
                    output = model(TOKENS, labels=TOKENS, use_cache=False)
                output.loss.backward()
                optimiser.step()
                results += [output.logits, *(p.grad for p in model.parameters())]
        return model, results

    _, expected = train(contextlib.nullcontext)
    model, results = train(lambda model: opscope.dump(model, out, **EVERYTHING))
    assert all(map(torch.equal, results, expected))
    assert_clean(out)

    ops = identities(out)
    assert len(ops) == len(set(ops))
    assert column(out, "round", path="", kernel=None, phase="forward") == [0, 1]
    recomputed = {path for path, _, phase, *_ in ops if phase == "recompute"}
    assert bool(recomputed) == (setup in ("checkpoint", "reentrant"))
    assert "lm_head" not in recomputed
    run = opscope.load_run(out)
    gradients = rows(out, role="parameter_grad", round=1)
    assert len({row["path"] for row in gradients}) > 10
    for row in gradients:
        recorded = run.tensor(
            row["path"], "parameter_grad", row["index"], 1, None, "backward", row["call"]
        )
        # Across reentrant checkpoints, autograd hands over a shared parameter's gradient in parts.
        if setup != "reentrant" or "relative_attention" not in row["path"]:
            assert torch.equal(
                recorded, model.get_submodule(row["path"]).get_parameter(row["name"]).grad
            )


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_generate_has_a_round_per_token(out, family):
    model = hugging_face(family)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **options)
    with opscope.dump(model, out, task="all", depth="kernel"):
        generated = model.generate(TOKENS, **options)
    assert all(map(torch.equal, generated.logits, expected.logits))
    assert column(out, "stage", "rounds") == ["prefill", "decode", "decode"]
    run = opscope.load_run(out)
    for round, logits in enumerate(expected.logits):
        assert torch.equal(run.tensor("lm_head", round=round)[:, -1], logits)
    if family == "t5":
        assert column(out, "round", path="encoder", kernel=None) == [0]
    assert_clean(out)


def test_attention_lists_its_own_layer_of_the_cache(out):
    model = hugging_face("llama")
    with opscope.dump(model, out):
        model.generate(TOKENS, max_new_tokens=3)
    inputs = rows(out, path="model.layers.1.self_attn", role="input", round=2)
    assert {r["argument"].partition(".")[2]: r["shape"] for r in inputs[-2:]} == {
        "layers.1.keys": [2, 1, 4, 8],
        "layers.1.values": [2, 1, 4, 8],
    }


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_inference_mode_shows_the_same_arithmetic_as_no_grad(tmp_path, family):
    model, kernels = hugging_face(family), []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            expected = model(TOKENS, labels=TOKENS).logits
            with opscope.dump(model, tmp_path / mode.__name__, depth="kernel") as out:
                assert torch.equal(model(TOKENS, labels=TOKENS).logits, expected)
        kernels.append([op for op in identities(out) if op[1] != "aten.detach_"])
    assert kernels[0] == kernels[1]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_encoder_fast_path_still_runs_and_is_named(out, capsys, padded):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x = torch.randn(2, 5, 16)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=mask)
        with opscope.dump(model, out, task="all", depth="kernel"):
            assert torch.equal(model(x, src_key_padding_mask=mask), expected)
    assert "aten._transformer_encoder_layer_fwd" in column(out, "kernel", path="layers.1")
    assert len(rows(out, path="layers.1", role="parameter")) == 12
    (notice,) = opscope.load_run(out).notices
    assert "TransformerEncoderLayer ran without calling its submodules" in notice
    assert notice in capsys.readouterr().err


def test_attention_lists_the_projection_that_it_never_calls(out):
    model, x = nn.Sequential(nn.MultiheadAttention(8, 2)), torch.randn(3, 1, 8)
    with opscope.dump(model, out, backward=True):
        model[0](x, x, x)[0].sum().backward()
    names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
    assert column(out, "name", "tensors", role="parameter") == names
    assert sorted(column(out, "name", "tensors", role="parameter_grad")) == sorted(names)


def test_a_module_called_twice(out):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = self.alias = nn.Linear(2, 2)

        def forward(self, x):
            return self.alias(self.step(x))

    model, x = Twice(), torch.ones(2)
    with opscope.dump(model, out, task="all"):
        model(x), model(x)
    calls = [(row["round"], row["call"], row["execution"]) for row in rows(out, "ops", path="step")]
    assert calls == [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 3)]
    assert torch.equal(opscope.load_run(out).tensor("step", call=1), model(x))


def test_a_sub_model_is_its_own_root(out):
    model = toy()
    with opscope.dump(model.blocks[1], out):
        model(TOKENS), model(TOKENS)
    assert column(out, "path", round=1) == ["", "norm", "up", "act", "down"]


def test_wrappers_and_late_modules_keep_plain_names(tmp_path):
    model = toy()
    with opscope.dump(model, tmp_path / "plain"):
        model(TOKENS)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    wrapped = nn.DataParallel(model)
    with opscope.dump(wrapped, tmp_path / "wrapped"):
        model.blocks[1].act = nn.GELU()
        wrapped(TOKENS)
    assert identities(tmp_path / "wrapped") == identities(tmp_path / "plain")
    assert column(tmp_path / "wrapped", "type", path="blocks.1.act") == ["GELU"]


def test_calling_forward_directly_still_counts_rounds(out):
    model = toy()
    with opscope.dump(model, out):
        for _ in range(3):
            model.forward(TOKENS)
    assert [(r["round"], r["call"]) for r in rows(out, "ops", path="head")] == [
        (0, 0),
        (1, 0),
        (2, 0),
    ]
    assert "Toy.forward() was called directly" in opscope.load_run(out).notices[0]


@pytest.mark.parametrize("how", ["whole", "block", "in place", "function", "broken"])
def test_compiled_code_stays_compiled_and_says_so(out, capsys, how):
    torch.compiler.reset()
    graphs_run = []

    def backend(graph, _):
        return lambda *inputs: graphs_run.append(len(graph.graph.nodes)) or graph(*inputs)

    def build():
        model = call = toy()
        if how == "block":
            model.blocks[1] = torch.compile(model.blocks[1], backend=backend, fullgraph=True)
        elif how == "in place":
            model.compile(backend=backend, fullgraph=True)
        elif how == "function":
            call = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
        else:
            if how == "broken":
                model.blocks[0].up.register_forward_hook(lambda *_: torch._dynamo.graph_break())
            call = torch.compile(model, backend=backend)
        return model, call

    expected = build()[1](TOKENS)
    plain_graphs = graphs_run[:]
    graphs_run.clear()
    torch.compiler.reset()
    model, call = build()
    with opscope.dump(model, out, task="all", depth="kernel"):
        assert torch.equal(call(TOKENS), expected)
    assert graphs_run == plain_graphs != []
    assert any("runs compiled" in notice for notice in opscope.load_run(out).notices)
    assert "runs compiled" in capsys.readouterr().err
    if how != "function":
        assert torch.equal(opscope.load_run(out).tensor(""), expected)
    if how == "block":
        assert len(rows(out, path="blocks.1", role="parameter")) == 6


def test_serving_threads_get_whole_rounds_of_their_own(out):
    model, count = toy(width=256), 4
    meet = threading.Barrier(count)
    model.blocks[0].register_forward_hook(lambda *_: (meet.wait(30), None)[1])
    results = {}

    def serve(thread):
        for request in range(3):
            token = thread * 3 + request
            with torch.no_grad():
                results[token] = model(torch.tensor([[token]]))

    with opscope.dump(model, out, task="all", depth="kernel"):
        threads = [threading.Thread(target=serve, args=(n,)) for n in range(count)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    run = opscope.load_run(out)
    assert len(set(Counter(column(out, "round")).values())) == 1
    assert all(row["execution"] == row["round"] for row in rows(out, "ops"))
    for round in range(12):
        token = run.tensor("", "input", round=round).item()
        assert torch.equal(run.tensor("head", round=round), results.pop(token))
    assert_clean(out)


class Applies(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Applies(lambda x: torch.einsum("abc,adc->abd", x, x)),
        lambda: Applies(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)),
        lambda: Applies(lambda x: torch.cdist(x, x)),
        lambda: Applies(lambda x, gru: gru(x)[0], nn.GRU(8, 8)),
        lambda: Applies(lambda x, bilinear: bilinear(x, x), nn.Bilinear(8, 8, 3)),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ],
)
def test_autocast_still_reaches_the_ops_inside_a_kernel(out, mode, make):
    model, x = make().eval(), torch.randn(2, 30, 8)
    with mode(), torch.autocast("cpu"):
        expected = model(x)
        with opscope.dump(model, out, depth="kernel"):
            result = model(x)
    assert result.dtype == expected.dtype
    assert torch.equal(result, expected)


def test_a_kernel_whose_formula_depends_on_being_watched_is_named(out):
    model = Applies(torch.linalg.svdvals)
    with opscope.dump(model, out, depth="kernel"):
        model(torch.eye(2))
    assert "torch may compute aten._linalg_svd" in opscope.load_run(out).notices[0]


def test_a_higher_order_operator(out):
    model, x = Applies(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), torch.ones(2)
    with opscope.dump(model, out, depth="kernel"):
        assert torch.equal(model(x), x.sin())
    assert column(out, "max", "tensors", kernel=None, role="output") == [x.sin().max()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_submodule_is_recorded_whole(out):
    model, x = nn.Sequential(torch.jit.script(nn.Linear(2, 2)), nn.Tanh()), torch.ones(2)
    with opscope.dump(model, out, task="all"):
        model(x)
    assert column(out, "type") == ["Sequential", "Linear", "Tanh"]
    assert torch.equal(opscope.load_run(out).tensor("0"), model[0](x))
    assert '"0" runs compiled' in opscope.load_run(out).notices[0]


def test_threads_that_a_forward_starts_stay_in_its_round(out):
    with ThreadPoolExecutor(2) as pool:
        model = Applies(
            lambda x, *parts: sum(pool.map(lambda part: part(x), parts)), nn.Tanh(), nn.ReLU()
        )
        with opscope.dump(model, out, depth="kernel"):
            for _ in range(3):
                model(torch.ones(2))
    assert column(out, "round", kernel="aten.tanh") == column(out, "round", "rounds") == [0, 1, 2]
    assert_clean(out)


def test_names_follow_a_model_that_is_rearranged(out):
    model = nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Sigmoid())
    with opscope.dump(model, out, depth="layer"):
        model(torch.ones(1))
        del model[0]
        model(torch.ones(1))
    assert [(r["path"], r["type"]) for r in rows(out, "ops", round=1)] == [
        ("0", "ReLU"),
        ("1", "Sigmoid"),
    ]
