"""Planted NaNs, and things that only look like one, through `opscope.dump(until_nan=True)`."""

import gc
import json
import linecache
import math

import numpy as np
import pytest
import torch
from models import TOKENS, hugging_face, toy
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opscope
from opscope.kernels import peaks
from opscope.values.nan import backups, checker

INF, NAN = math.inf, math.nan


@pytest.fixture(params=["cpu", "accelerator"], autouse=True)
def path(request, monkeypatch):
    """An accelerator's tensors are read by torch ops, and judged later."""
    if request.param == "accelerator":
        monkeypatch.setattr(peaks, "memory_of", lambda tensor: None)
        monkeypatch.setattr(checker, "ISA", "torch")
    return request.param


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 4))


def batch():
    return torch.linspace(-1, 1, 16).view(4, 4)


def train(model, steps=2, optimizer=None, data=batch, loss=lambda y: y.square().mean()):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(data())).backward()
        optimizer.step()


def origin(model, out, run=None, **options):
    with (
        pytest.raises(FloatingPointError) as raised,
        opscope.dump(model, out, until_nan=True, **options),
    ):
        (run or train)(model)
    found = json.loads((out / "origins" / "rank-0.json").read_text())
    assert found["name"] in str(raised.value)
    return found | {"text": str(raised.value)}


def clean(model, out, run=train):
    with opscope.dump(model, out, until_nan=True):
        result = run(model)
    assert opscope.load_run(out).notices == []
    return result


def line_of(source):
    file, _, number = source.rpartition(":")
    return linecache.getline(file, int(number))


def saved(out, found, index=0):
    keys = {key: found[key] for key in ("kernel", "round", "phase", "call")}
    return opscope.load_run(out).tensor(found["path"], "input", index, **keys)


def test_an_overflow_late_in_training_with_its_inputs_and_their_growth(out):
    seen = []

    def grow(x):
        seen.append(x.detach().abs() / x.detach().abs().max() * 1.1 ** len(seen))
        return x + seen[-1].exp().clamp(max=0)

    found = origin(around(grow), out, lambda model: train(model, 100))
    assert (found["name"], found["value"]) == ("1/aten.exp@round=48", "+Inf")
    assert ".exp()" in line_of(found["source"])
    assert torch.equal(saved(out, found), seen[48])
    growth = next(line for line in found["text"].splitlines() if line.startswith("its inputs"))
    assert growth.split()[2] == "1"
    assert growth.split()[-2:] == [f"{1.1**47:.3g}", f"{1.1**48:.3g}"]


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("kernel", ["sqrt_", "mul_"])
def test_an_in_place_kernel_keeps_its_input(out, path, kernel, size):
    before = torch.linspace(-1e20, 1e20, size)

    def spoil(x):
        values = before.clone()
        return x + (values.sqrt_() if kernel == "sqrt_" else values.mul_(1e20))[:4]

    found = origin(around(spoil), out)
    assert (found["kernel"], found["cause"]) == (f"aten.{kernel}", "computed")
    if (path, kernel, size) == ("accelerator", "mul_", 100_000):
        assert found["tensors"][0]["note"] == "overwritten"
    else:
        assert torch.equal(saved(out, found), before)


def test_an_input_too_large_to_copy_is_marked(out, monkeypatch):
    monkeypatch.setattr(backups, "_MAX_BYTES", 8)
    found = origin(around(lambda x: (x - 9).log_()), out)
    assert (found["name"], found["cause"]) == ("1/aten.log_", "computed")
    with pytest.raises(opscope.InputError, match="overwritten"):
        saved(out, found)


def rooted(x):
    return (x - x.detach()).sqrt()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_names_the_forward_line(out, reentrant):
    model = around(rooted)
    if reentrant is not None:
        model[1] = Apply(lambda x: checkpoint(rooted, x, use_reentrant=reentrant))
    found = origin(model, out)
    assert (found["path"], found["phase"], found["forward_kernel"]) == (
        "1",
        "backward",
        "aten.sqrt",
    )
    assert ".sqrt()" in line_of(found["source"])
    assert saved(out, found).isfinite().all()


def test_a_gradient_that_no_kernel_reads_again(out):
    model = nn.Linear(4, 4)
    model.forward = lambda x: x + (model.bias - model.bias.detach()).sqrt()
    assert origin(model, out, lambda m: m(batch()).sum().backward())["phase"] == "backward"


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (lambda y: (y - 9).log().mean(), "outside/aten.log"),
        (lambda y: -(y * 0 + torch.arange(4)).log().mean(), "outside/aten.log"),
        (lambda y: rooted(y).mean(), "outside/aten.div#1@backward"),
        (lambda y: y.mean() * NAN, "outside/aten.mul"),
        (lambda y: functional.cross_entropy(y, torch.full((4,), -100)), "outside/aten.nll_loss_"),
    ],
)
def test_the_loss(out, loss, name):
    found = origin(around(torch.tanh), out, lambda model: train(model, loss=loss))
    assert found["name"].startswith(name)
    assert (found["cause"], found["source"].partition(":")[0]) == ("computed", __file__)


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [(None, "addcdiv_"), ("foreach", "_foreach_addcdiv_"), ("fused", "_fused_adam_")],
)
def test_the_optimiser(out, kind, kernel):
    model = toy()  # Unused embeddings have no gradient, and so divide zero by zero.
    before = model.word_embedding.weight.detach().clone()
    optimizer = torch.optim.Adam(model.parameters(), eps=0, **({kind: True} if kind else {}))
    found = origin(model, out, lambda model: train(model, 1, optimizer, lambda: TOKENS))
    assert (found["name"], found["cause"]) == (f"outside/aten.{kernel}", "computed")
    assert found["torch_source"].startswith("torch/optim/adam.py:")
    assert found["tensors"][0]["owner"] == "parameter word_embedding.weight"
    assert len(found["tensors"]) < 12
    assert torch.equal(saved(out, found), before)


@pytest.mark.parametrize("grow", [lambda x: x * 1e9, lambda x: x.div_(1e-9)])
def test_a_large_tensor_that_is_only_ever_scaled(out, grow):
    def run(model):
        model(batch())
        average = torch.ones(1 << 19)
        for _ in range(9):
            average = grow(average)

    found = origin(around(torch.tanh), out, run)
    assert (found["call"], found["cause"]) == (4, "computed")
    assert saved(out, found)[0].item() == pytest.approx(1e36)


@pytest.mark.parametrize("rate", [NAN, INF])
def test_a_learning_rate_that_is_not_finite(out, rate):
    model = around(torch.tanh)
    found = origin(model, out, lambda m: train(m, 1, torch.optim.SGD(m.parameters(), rate)))
    assert (found["name"], found["cause"]) == ("outside/aten.add_", "computed")


def test_running_statistics_that_overflow(out):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    clean(model, out)
    found = origin(model, out, lambda m: train(m, data=lambda: batch() * 1e21), force=True)
    assert (found["name"], found["value"]) == ("1/aten.native_batch_norm", "+Inf")
    outputs = [row for row in found["tensors"] if row["role"] == "output"]
    assert [row["index"] for row in outputs] == list(range(len(outputs)))
    assert [row["argument"] for row in outputs if row["inf_count"]] == ["running_var"]


def test_gradient_clipping(out):
    def run(model):
        (model(batch()).sum() * 1e30).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    assert "clip_grad.py" in origin(around(torch.tanh), out, run)["torch_source"]


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("cause", "tensor"), [("data", "input"), ("parameter", "2.weight")])
def test_what_was_already_there(out, cause, tensor, inside, value):
    model, data = around(torch.tanh), batch()
    model[0] = nn.LayerNorm(4)

    def plant():
        (data if cause == "data" else model[2].weight.data)[1, 1] = value

    def run(model):
        if inside:
            plant()
        train(model, data=lambda: data.clone())

    if not inside:
        plant()
    found = origin(model, out, run)
    assert (found["cause"], found["tensor"]) == (cause, tensor)
    assert f'already in the {cause} "{tensor}"' in found["text"]


def test_labels_and_numpy(out):
    labels = torch.tensor([0, 1, NAN, 3])
    run = lambda model: train(model, loss=lambda y: (y - labels).abs().sum())  # noqa: E731
    assert origin(around(torch.tanh), out, run)["cause"] == "data"

    def behind_torch(x):
        x.detach().numpy()[0] = np.nan
        return x * 2

    found = origin(around(behind_torch), out, force=True)
    assert (found["name"], found["cause"]) == ("1/aten.mul", "unseen")


def planted(x):
    x = x.clone()
    x[0, 0] = INF
    return x


@pytest.mark.parametrize(
    "fault",
    [planted, lambda x: x * INF, lambda x: x + torch.tensor(NAN), lambda x: -x.abs() * 1e30 * 1e30],
)
def test_an_infinity_is_blamed_on_its_maker(out, fault):
    found = origin(around(fault), out)
    assert (found["path"], found["cause"], found["phase"]) == ("1", "computed", "forward")


KEEP = torch.ones(4, 4, dtype=torch.bool).tril()
BIAS = torch.zeros(4, 4).masked_fill(~KEEP, -INF)
LOWEST = torch.finfo(torch.float32).min
MASKS = {
    "masked_fill": lambda x, keep: x.masked_fill(~keep, -INF),
    "in place": lambda x, keep: x.clone().masked_fill_(~keep, -INF).mul_(2),
    "full": lambda x, keep: x + torch.full((4, 4), -INF).masked_fill(keep, 0),
    "where": lambda x, keep: torch.where(keep, x, -INF),
    "log": lambda x, keep: x + keep.float().log(),
    "finfo": lambda x, keep: x + ~keep * LOWEST + ~keep * LOWEST,
    "half": lambda x, keep: (x + ~keep * -1e9).half().float(),
    "given": lambda x, keep: x + BIAS.masked_fill(~keep, -INF),
    "negated": lambda x, keep: x - torch.zeros(4, 4).masked_fill(~keep, -INF).abs(),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_no_alarm_until_it_covers_a_row(out, mask):
    clean(around(lambda x: (mask(x, KEEP).t().contiguous().t() / 2).softmax(-1)), out)
    found = origin(around(lambda x: mask(x, KEEP.tril(-1)).softmax(-1)), out, force=True)
    assert (found["name"], found["cause"]) == ("1/aten._softmax", "computed")
    assert found["came_from"]["name"].startswith("1/")


def test_a_masked_target_is_an_alarm(out):
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x + BIAS))
    aim = lambda n: lambda y: functional.cross_entropy(y, torch.full((4,), n))  # noqa: E731
    clean(model, out, lambda model: train(model, loss=aim(0)))
    found = origin(model, out, lambda model: train(model, loss=aim(3)), force=True)
    assert found["kernel"] == "aten.nll_loss_forward"


def test_a_filled_in_infinity_is_not_called_data(out):
    loss = lambda y: (y + torch.full((4,), -INF)).sum()  # noqa: E731
    found = origin(around(torch.tanh), out, lambda model: train(model, loss=loss))
    assert (found["name"], found["cause"]) == ("outside/aten.full", "computed")


@pytest.mark.parametrize("mask", ["masked_fill", "given"])
def test_the_divergence_of_masked_policies(out, mask):
    def loss(y):
        old, new = (Categorical(logits=MASKS[mask](y.detach() * n, KEEP)) for n in (1, 2))
        return y.mean() + kl_divergence(old, new).mean()

    clean(around(torch.tanh), out, lambda model: train(model, loss=loss))

    def narrow(y):
        return kl_divergence(Normal(y, 1), Normal(0, 1e-30)).mean()

    found = origin(around(torch.tanh), out, lambda model: train(model, loss=narrow), force=True)
    assert found["torch_source"].startswith("torch/distributions/kl.py")


def noise(*shape):
    blank = torch.empty(shape)
    blank.numpy()[...] = np.nan
    return blank


def by_slices(x):
    buffer = noise(8, 4)
    buffer[:2], buffer[2:4] = x[:2], x[2:]
    return buffer.clone()[:4]


HARMLESS = {
    "slices": by_slices,
    "beta": lambda x: torch.addmm(noise(4, 4), x, x, beta=0),
    "out": lambda x: x + torch.exp(x.detach(), out=noise(4, 4)),
    "norm at zero": lambda x: x + (x * 0).norm(dim=-1) + (x * 0).std() + (x * 0) ** (x * 0 + 2),
    "minimum": lambda x: x + x.masked_fill(~KEEP, INF).amin(-1),
    "isfinite": lambda x: x * (x + BIAS).isfinite(),
    "attention": lambda x: functional.scaled_dot_product_attention(
        *[x[None, None]] * 3, BIAS.masked_fill(KEEP.triu(), -INF)
    ),
    "ctc": lambda x: (
        x
        + functional.ctc_loss(x.log_softmax(-1), torch.ones(9).long(), [4], [9], zero_infinity=True)
    ),
    "odd tensors": lambda x: (
        x
        + torch.fft.fft(x).abs()
        + x.detach().to_sparse().to_dense()
        + x.detach().to(torch.float8_e5m2).float()
        + torch.empty(0).sum()
        + torch.ones(1, device="meta").exp().numel()
    ),
}


@pytest.mark.parametrize("function", HARMLESS.values(), ids=HARMLESS)
def test_no_alarm(out, function):
    def run(model):
        train(model)
        nn.utils.clip_grad_norm_(model.parameters(), INF)

    clean(around(function), out, run)


def test_uninitialised_memory_that_reaches_the_loss(out):
    found = origin(around(lambda x: x + noise(4, 4)), out)
    assert (found["name"], found["cause"]) == ("1/aten.add", "uninitialised")


def scaled_training(model, steps=30, make=torch.amp.GradScaler, **kind):
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    scaler = make("cpu", init_scale=2.0**24)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(batch()).float().square().mean()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("kind", [{}, {"fused": True}])
def test_a_skipped_step_is_no_alarm(out, kind):
    scale = clean(around(torch.tanh), out, lambda model: scaled_training(model, 12, **kind))
    assert 2.0**12 < scale < 2.0**24


@pytest.mark.parametrize("is_late", [False, True])
def test_a_scaler_that_overrides_scale(out, is_late):
    def define():
        class Sharded(torch.amp.GradScaler):  # Like FSDP's, it does not call the base's method.
            def scale(self, loss):
                if self._scale is None:
                    self._lazy_init_scale_growth_tracker(loss.device)
                return loss * self._scale

        return Sharded

    early = None if is_late else define()
    run = lambda model: scaled_training(model, 12, early or define())  # noqa: E731
    assert clean(around(torch.tanh), out, run) < 2.0**24


def test_real_faults_under_a_scaler(out):
    assert origin(around(torch.log), out, scaled_training)["name"] == "1/aten.log"
    found = origin(around(rooted), out, scaled_training, force=True)
    assert (found["path"], found["phase"], found["round"]) == ("1", "backward", 50)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_watching_changes_no_result_and_leaves_nothing(out, family):
    tokens = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]])

    def run(model):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.train().parameters(), foreach=family == "t5")
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=family == "llama"):
                model(tokens, attention_mask=tokens > 0, labels=tokens).loss.backward()
            optimizer.step()
        with torch.inference_mode():
            sampled = model.eval().generate(tokens, max_new_tokens=3, do_sample=True, top_p=0.9)
        return [sampled, *model.parameters()]

    before = nn.Module.__call__, torch.amp.GradScaler.scale
    assert all(map(torch.equal, run(hugging_face(family)), clean(hugging_face(family), out, run)))
    assert (nn.Module.__call__, torch.amp.GradScaler.scale) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_compiled_module_is_judged_whole(out):
    def backend(graph, examples):  # As generated code does, it goes around the dispatcher.
        return lambda x: [x.detach().clone().apply_(lambda _: NAN)]

    model = around(torch.tanh)
    model[1] = torch.compile(model[1], backend=backend)
    found = origin(model, out)
    assert (found["name"], found["cause"]) == ("1", "computed")


def test_a_loop_that_skips_errors_is_stopped_too(out):
    def run(model):
        for _ in range(3):
            try:
                model(batch())
            except Exception:
                continue
        pytest.fail("the loop ran on")

    assert origin(around(torch.log), out, run)["round"] == 0


def test_memory_and_disk_stay_flat(out):
    model, counts = around(lambda x: (x + KEEP.float().log()).softmax(-1)), []
    with opscope.dump(model, out, until_nan=True):
        for _ in range(2):
            train(model, 40)
            gc.collect()
            counts.append(sum(issubclass(type(o), torch.Tensor) for o in gc.get_objects()))
    assert counts[1] <= counts[0]
    rounds = opscope.load_run(out).table("peaks")["round"].unique().to_pylist()
    assert len(rounds) <= 32
    assert (rounds[0], rounds[-16:]) == (0, list(range(64, 80)))


def test_the_answer_outlasts_the_size_cap(out):
    found = origin(around(torch.log), out, max_bytes=10)
    assert found["name"] == "1/aten.log"


@pytest.mark.parametrize(
    "option", [{"task": "tensor"}, {"only": "0"}, {"backward": True}, {"format": "atb"}]
)
def test_options_that_do_not_apply_are_refused(out, option):
    with pytest.raises(opscope.InputError, match=f"--{next(iter(option))} cannot be used with"):
        opscope.dump(toy(), out, until_nan=True, **option).__enter__()
    assert not out.exists()


@pytest.mark.parametrize("name", ["1", "1/aten.pow"])
def test_an_ignored_op_is_an_alarm_only_if_it_does_harm(out, name):
    def zeroed(x):
        scale = torch.zeros(4).pow(-0.5)
        return x * scale.masked_fill(scale.isinf(), 0)

    def step(function, **options):
        model = around(function)
        with opscope.dump(model, out, until_nan=True, force=True, **options):
            model(batch()).sum().backward()

    with pytest.raises(FloatingPointError, match=r"1/aten\.pow"):
        step(zeroed)
    step(zeroed, ignore=[name, "nowhere"])
    assert opscope.load_run(out).notices == ['ignore: "nowhere" matched no op; check the name']
    with pytest.raises(FloatingPointError, match=r"1/aten\.pow"):
        step(lambda x: x * torch.zeros(4).pow(-0.5), ignore=name)
