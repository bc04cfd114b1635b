"""Swapped modules do what the originals do, and are ordinary modules."""

import copy
import io
import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import opscope
from opscope.errors import InputError
from opscope.int8.building import backend_of, build
from opscope.int8.calibration import calibrate
from opscope.int8.conv import Absorbed
from opscope.int8.module import QuantizedModule
from opscope.int8.portable import export_tensors, restore
from opscope.int8.survey import survey
from opscope.int8.swapping import Swapper, quantize
from opscope.kernels.isa import usable_isas
from opscope.ops.choice import FP32, Choice

INT8 = Choice("int8")
CHOICES = [
    INT8,
    Choice("int8", "per_tensor", "per_tensor", scheme="symmetric"),
    Choice("int8", "per_group", "per_group", group_size=8),
    Choice("int8", mode="static"),
    Choice("int8", mode="static", calibration="percentile", smoothing=0.5),
    Choice("int8", mode="static", calibration="kl", scheme="symmetric"),
    Choice("weight_only"),
    Choice("bf16"),
]


def exported(model):
    tensors, aliases = export_tensors(model)
    return tensors | {name: tensors[twin] for name, twin in aliases.items()}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def swapped(model, inputs=None, choice=INT8):
    swapper = Swapper(model, None if inputs is None else calibrate(model, [inputs]))
    swapper.apply({path: choice for path, op in swapper.ops.items() if not op.refusal(choice)})
    assert swapper.plan
    return swapper.finish()


def plan_of(tuned):
    return {p: getattr(tuned.get_submodule(p), "choice", FP32) for p in survey(Mixed()).ops}


def assert_close(found, expected, allowed=0.03):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).float().norm() < allowed * expected.float().norm()


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels).eval()
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
        tensor.normal_()
    return norm


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.conv = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), batch_norm(4), nn.ReLU())
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight
        self.eval()

    def forward(self, ids):
        return self.head(self.layer(self.conv(self.embed(ids)[:, None]).mean(1)))


IDS = torch.arange(120).view(4, 30) % 50


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_is_close_and_survives_saving_and_copying(choice):
    model = Mixed()
    before, expected = copy.deepcopy(model.state_dict()), model(IDS)
    tuned = swapped(model, IDS, choice)
    out = tuned(IDS)
    assert_close(out, expected, 0.05)
    assert not torch.equal(out, expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    pickled = io.BytesIO()
    torch.save(tuned, pickled)
    other = swapped(Mixed(), IDS, choice)
    other.load_state_dict(tuned.state_dict())
    with torch.device("meta"):
        skeleton = Mixed()
    for twin in (
        copy.deepcopy(tuned),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        restore(skeleton, plan_of(tuned), exported(tuned)),
        other,
    ):
        assert torch.equal(twin(IDS), out)


def test_a_tied_head_is_stored_once():
    tensors, aliases = export_tensors(swapped(Mixed()))
    assert aliases["head.codes"] == "embed.codes"
    assert "head.codes" not in tensors


@pytest.mark.parametrize("isa", ["torch", "avx2"])
def test_another_instruction_set_gives_the_same_answer(isa, tmp_path):
    if isa not in usable_isas():
        pytest.skip(f"this CPU cannot run {isa}")
    tuned, x = swapped(nn.Linear(70, 33)), torch.randn(5, 70)
    torch.save((tuned, x, tuned(x)), tmp_path / "saved.pt")
    script = (
        "import torch; model, x, out = torch.load('saved.pt', weights_only=False);"
        "print(model.backend, torch.equal(model(x), out))"
    )
    environment = os.environ | {"OPSCOPE_ISA": isa}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.decode().split() == [isa, "True"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("head.codes", lambda t: t[:, :5], r"codes is int8 \[50, 5\], not int8 \[50, 32\]"),
        ("head.codes", lambda t: t.float(), "codes is float32"),
        ("head.codes", lambda t: torch.full_like(t, -128), "codes holds -128"),
        ("head.scales", lambda t: t * math.nan, "not positive and finite"),
        ("conv.0.scales", lambda t: t[:1], r"scales is float32 \[1, 1\]"),
        ("conv.0.relu", None, "relu is missing"),
        ("layer.self_attn.v_proj.bias", None, "bias is missing"),
        ("embed.scales", None, "scales is missing"),
        ("conv.1.absorbed", None, r"conv\.1\.weight"),
        ("conv.2.absorbed", None, None),
        ("layer.norm1.weight", lambda t: t[:3], r"layer\.norm1\.weight"),
    ],
)
def test_damaged_tensors_are_refused(name, damage, message):
    tuned = swapped(Mixed(), IDS)
    state, expected = tuned.state_dict(), tuned(IDS)
    if damage:
        state[name] = damage(state[name])
    else:
        del state[name]
    if message is None:  # A second ReLU changes nothing.
        assert torch.equal(restore(Mixed(), plan_of(tuned), state)(IDS), expected)
        return
    with pytest.raises(InputError, match=message):
        restore(Mixed(), plan_of(tuned), state)
    with pytest.raises(RuntimeError, match=name.rpartition(".")[2]):
        tuned.load_state_dict(state)
    assert torch.equal(tuned(IDS), expected)


def test_an_op_goes_back_to_fp32_with_what_it_had_absorbed():
    model = Mixed()
    swapper = Swapper(model, calibrate(model, [IDS]))
    assert swapper.model.head.weight.data_ptr() == model.head.weight.data_ptr()
    swapper.set("conv.0", INT8)
    assert isinstance(swapper.model.conv[1], Absorbed)
    swapper.set("conv.0", FP32)
    tuned, expected = swapper.finish(), model(IDS)
    model.head.weight.zero_()
    assert torch.equal(tuned(IDS), expected)


@pytest.mark.parametrize(
    ("path", "choice", "message"),
    [
        ("haed", INT8, '"haed" is not an op that can be quantised; closest is "head"'),
        ("head", Choice("int8", mode="static"), '"head": static scales and smoothing need calib'),
        ("conv.0", Choice("int8", "per_group"), '"conv.0": only a plain 1x1 convolution has'),
    ],
)
def test_a_plan_that_cannot_be_followed_says_why(path, choice, message):
    with pytest.raises(InputError, match=message):
        quantize(Mixed(), {path: choice})


def test_weights_that_are_not_finite_are_refused():
    layer = nn.Linear(4, 4)
    layer.weight[1, 2] = math.inf
    with pytest.raises(InputError, match="NaN or Inf"):
        build(layer, INT8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models(dtype):
    model = Mixed()
    converted_after, expected = swapped(model, IDS).to(dtype), model.to(dtype)(IDS)
    assert_close(converted_after(IDS), expected)
    assert_close(swapped(model, IDS)(IDS), expected)


def test_autocast_grad_mode_and_inference_mode():
    model = Mixed()
    tuned = swapped(model, IDS)
    with torch.autocast("cpu"):
        assert_close(tuned(IDS), model(IDS))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert_close(tuned(IDS), model(IDS))
            assert_close(swapped(model, IDS)(IDS), model(IDS))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracing_and_compiling_see_the_native_call():
    tuned = swapped(nn.Sequential(nn.Conv1d(3, 4, 2), nn.ReLU(), nn.Linear(7, 5)))
    x = torch.randn(2, 3, 8)
    assert torch.equal(torch.jit.trace(tuned, torch.randn(2, 3, 8))(x), tuned(x))
    assert torch.equal(torch.compile(tuned, backend="aot_eager", fullgraph=True)(x), tuned(x))


def test_profile_and_dump_name_the_kernels(tmp_path):
    tuned = swapped(Mixed(), IDS)
    expected = tuned(IDS)
    with opscope.profile(tuned, tmp_path / "profile"):
        assert torch.equal(tuned(IDS), expected)
    with opscope.dump(tuned, tmp_path / "dump", depth="kernel"):
        assert torch.equal(tuned(IDS), expected)
    for run, table in (("profile", "timings"), ("dump", "tensors")):
        rows = opscope.load_run(tmp_path / run).table(table).to_pylist()
        ops = {(row["path"], row["kernel"]) for row in rows}
        assert {("head", "opscope.int8_linear"), ("conv.0", "opscope.int8_conv")} <= ops


def test_two_builds_of_one_plan_compare_as_identical():
    model = Mixed()
    found = opscope.compare(swapped(model, IDS), swapped(model, IDS), inputs=IDS)
    assert found.verdict == "identical"


def test_printing_says_what_runs():
    tuned = swapped(nn.Linear(3, 4))
    expected = f"in_features=3, out_features=4, bias=True, int8, backend={backend_of(tuned)}"
    assert repr(tuned) == f"QuantizedLinear({expected})"


@pytest.mark.parametrize("layer", [nn.Linear(9, 5), nn.Conv2d(4, 6, (2, 3)), nn.Embedding(9, 5)])
def test_code_that_reads_the_weight_gets_its_values(layer):
    weight = swapped(layer).weight
    assert (weight.shape, weight.dtype) == (layer.weight.shape, torch.float32)
    assert_close(weight * 1, layer.weight, 0.01)
    assert_close(weight.data[1], layer.weight[1], 0.01)


def test_a_shared_module_stays_shared():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    tuned = swapped(model, x)
    assert tuned[0] is tuned[2]
    assert isinstance(tuned[2], QuantizedModule)
    assert torch.equal(restore(model, {"0": INT8}, exported(tuned))(x), tuned(x))


def test_a_parametrised_weight_is_taken_as_it_is_used():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), torch.randn(3, 8)
    layer.parametrizations.weight.original0.mul_(3)
    assert_close(swapped(layer, x)(x), layer(x))


def test_what_cannot_be_swapped_is_left_with_a_reason():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = nn.Linear(2, 2)
    hooked.register_forward_hook(lambda *_: None)
    reasons = {
        Doubled(2, 2): "Doubled has a forward of its own",
        hooked: "it has forward hooks, which a swap would lose",
        nn.Linear(2, 2).double(): "its weight is float64",
        nn.LazyLinear(2): "it is lazy, and has not run yet",
        nn.Embedding(2, 2, max_norm=1): "max_norm makes it rewrite its weight as it runs",
        nn.MultiheadAttention(4, 2, add_bias_kv=True): "it has add_bias_kv or add_zero_attn",
        nn.Conv3d(2, 2, 1): "there is no INT8 kernel for a Conv3d",
    }
    found = survey(nn.ModuleList(reasons))
    assert not found.ops
    assert list(found.skipped.values()) == list(reasons.values())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("choice", [INT8, Choice("weight_only"), Choice("bf16")])
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2, "padding": 1, "bias": False},
        {"dilation": 3, "padding": "same"},
        {"padding": "valid", "groups": 2},
        {"padding": 2, "groups": 6, "stride": 2},
        {"padding": "same", "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "circular"},
    ],
)
def test_convolutions_of_every_geometry(choice, rank, settings):
    conv = (nn.Conv1d, nn.Conv2d)[rank - 1](6, 12, (4, 3)[:rank], **settings)
    x = torch.randn(2, 6, *(13, 11)[:rank])
    for tuned in (swapped(conv, None, choice), swapped(conv, x, choice)):
        assert_close(tuned(x), conv(x))
        assert_close(tuned(x[0]), conv(x[0]))
        assert tuned(x).is_contiguous()
        assert tuned(x[:0]).shape == conv(x[:0]).shape
        with pytest.raises(ValueError, match="takes 6 channels"):
            tuned(x[:, :5])


class Frozen(nn.Module):
    def forward(self, x):
        return torch.relu(x * -2 + 1)


class Wired(nn.Module):
    def __init__(self, wiring, *after):
        super().__init__()
        self.conv, self.wiring = nn.Conv2d(3, 3, 3, padding=1), wiring
        self.after = nn.ModuleList(after or (batch_norm(3), nn.ReLU(inplace=True)))
        self.eval()

    def forward(self, x):
        return self.wiring(self.conv(x), *self.after)


@pytest.mark.parametrize(
    ("wiring", "after", "absorbed", "channels_last"),
    [
        (lambda y, norm, relu: relu(norm(y)), (), 2, True),
        (lambda y, norm, relu: relu(norm(y)).view(len(y), -1), (), 2, False),
        (lambda y, norm, relu: relu(norm(y)) + y, (), 0, True),
        (lambda y, norm, relu: (relu(norm(y)), y)[0] + relu(norm(y) * 0 - 1), (), 0, True),
        (lambda y, norm, relu: relu(relu(norm(y)) - 1), (), 1, True),
        (lambda y, norm, relu: relu(norm(y).add_(1)), (), 1, True),
        (lambda y, norm, relu: norm(relu(y)), (), 1, True),
        (lambda y, norm, relu6: relu6(norm(y)), (batch_norm(3), nn.ReLU6()), 1, True),
        (lambda y, own: own(y), (Frozen(),), 1, True),
        (lambda y, norm: norm(y), (nn.BatchNorm2d(3, track_running_stats=False),), 0, True),
        (lambda y, pool: pool(y), (nn.MaxPool2d(3, 1, 1),), 0, True),
    ],
)
def test_a_convolution_absorbs_only_what_the_data_flow_allows(
    wiring, after, absorbed, channels_last
):
    model, x = Wired(wiring, *after), torch.randn(2, 3, 8, 8)
    tuned = swapped(model, x)
    assert sum(isinstance(module, Absorbed) for module in tuned.modules()) == absorbed
    assert tuned.conv.channels_last == channels_last
    assert_close(tuned(x), model(x))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("sizes", [{}, {"kdim": 10, "vdim": 12, "bias": False}])
def test_attention_takes_every_kind_of_call(batch_first, sizes):
    attention = nn.MultiheadAttention(16, 4, batch_first=batch_first, **sizes).eval()
    tuned = swapped(attention, None, Choice("weight_only"))
    shapes = (5, 16), (7, attention.kdim), (7, attention.vdim)
    single = [torch.randn(shape) for shape in shapes]
    batch = [torch.randn(3, *shape).transpose(0, int(not batch_first)) for shape in shapes]
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    later = torch.ones(5, 7, dtype=torch.bool).triu(1)
    for inputs, options in [
        (batch, {"key_padding_mask": padding, "attn_mask": later}),
        (batch, {"attn_mask": torch.randn(12, 5, 7), "average_attn_weights": False}),
        (batch, {"attn_mask": later, "is_causal": True, "need_weights": False}),
        (single, {"key_padding_mask": padding[1]}),
    ]:
        (out, weights), expected = tuned(*inputs, **options), attention(*inputs, **options)
        assert_close(out, expected[0])
        if weights is not None or expected[1] is not None:
            assert_close(weights, expected[1])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("only", ["", "encoder.layers.1.linear2"])
def test_a_transformer_leaves_its_fast_path_and_keeps_its_answers(only):
    model = nn.Transformer(32, 4, 2, 1, 48, batch_first=True).eval()
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    inputs = {"src": torch.randn(2, 9, 32), "tgt": torch.randn(2, 5, 32)}
    inputs["src_key_padding_mask"] = padding
    tuned = quantize(model, {only: INT8}) if only else swapped(model, inputs, CHOICES[3])
    assert_close(tuned(**inputs), model(**inputs))
    x = inputs["src"] * math.nan
    assert tuned.encoder(x, src_key_padding_mask=padding)[0].isnan().all()


@pytest.mark.parametrize("family", ["T5", "GPT2"])
def test_hugging_face_models_that_read_or_transpose_their_weights(family):
    transformers = pytest.importorskip("transformers")
    ids = IDS[:2, :9]
    if family == "T5":
        config = transformers.T5Config(
            vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4
        )
        model = transformers.T5ForConditionalGeneration(config).eval()
        inputs = {"input_ids": ids, "decoder_input_ids": ids}
    else:
        config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=4)
        model, inputs = transformers.GPT2LMHeadModel(config).eval(), {"input_ids": ids}
    tuned = swapped(model, inputs)
    assert not survey(tuned).ops
    assert_close(tuned(**inputs).logits, model(**inputs).logits, 0.05)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "decoder_start_token_id": 0}
    assert tuned.generate(ids, **options).shape == model.generate(ids, **options).shape


@pytest.mark.parametrize("choice", CHOICES)
def test_a_pointwise_convolution_is_a_linear_layer_over_pixels(choice):
    model = nn.Sequential(nn.Conv2d(16, 9, 1, stride=(2, 3)), batch_norm(9), nn.ReLU())
    x = torch.randn(2, 16, 30, 31)
    tuned = swapped(model, x, choice)
    assert_close(tuned(x), model(x))
    assert torch.equal(copy.deepcopy(tuned)(x[:0]), model(x[:0]))
    if choice == INT8:
        x[:, :, 0, 0] *= 1000
        assert_close(tuned(x)[:, :, 1:], model(x)[:, :, 1:])


def test_an_embedding_that_only_scales_its_rows_is_swapped():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 5.5

    class Shifted(nn.Embedding):
        def forward(self, ids):
            return super().forward((ids + 2) % 50)

    scaled = Scaled(50, 16)
    assert_close(swapped(scaled)(IDS), scaled(IDS))
    assert survey(Shifted(50, 16)).skipped == {"": "Shifted has a forward of its own"}


def test_an_embedding_that_never_runs_follows_its_twin():
    model = Mixed()
    model.shared = nn.Embedding(50, 32)
    model.shared.weight = model.embed.weight
    swapper = Swapper(model, calibrate(model, [IDS]))
    swapper.apply({"embed": INT8, "shared": FP32})
    assert swapper.plan == {"embed": INT8, "shared": INT8}
    swapper.apply({})
    assert not swapper.plan


@pytest.mark.parametrize("choice", [INT8, Choice("int8", "per_group", group_size=5)])
def test_an_embedding_gives_its_rounded_rows_or_an_index_error(choice):
    tuned = swapped(nn.Embedding(50, 13), None, choice)
    for ids in (IDS.T, IDS.int(), IDS[0, 0], IDS[:0]):
        assert torch.equal(tuned(ids), tuned.weight[ids])
    for outside in (50, -1, 2**62):
        with pytest.raises(IndexError):
            tuned(torch.tensor([3, outside]))
