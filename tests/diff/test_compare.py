import inspect
import types

import pytest
import torch
from faults import IDS, assert_fault, assert_rounding, batch_for, lively, scaled, twin
from models import TOKENS, Block, toy
from torch import nn

import opscope

DTYPES = [torch.float32, torch.bfloat16]


def test_a_copy_is_identical():
    model = toy()
    found = opscope.compare(model, twin(model), TOKENS)
    assert (found.verdict, found.culprit, found.finding) == ("identical", None, None)
    assert found.unmatched == {"reference": [], "candidate": []}


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype_is_rounding_whichever_is_the_reference(family, dtype):
    model = lively(family)
    for pair in (model, twin(model, dtype)), (twin(model, dtype), model):
        assert opscope.compare(*pair, batch_for(family)).verdict == "rounding"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", ["blocks.0.norm", "blocks.1.up", "blocks.0", "head"])
def test_a_scaled_output_is_found_with_its_size(dtype, path):
    model = toy(width=64)
    found = opscope.compare(model, scaled(twin(model, dtype), path, 1.02), TOKENS)
    assert_fault(found, path, "times 1.02")
    assert found.finding.own_error == pytest.approx(0.02, abs=0.002)
    assert found.finding.bound < 0.02
    assert found.finding.kernel == "aten.mul"
    assert "faults.py:" in found.finding.source


def test_the_ops_after_a_fault_have_inherited_it():
    model = toy()
    found = opscope.compare(model, scaled(twin(model), "blocks.0.up", 1.5), TOKENS)
    assert [row.path for row in found.rows if row.status == "fault"] == ["blocks.0.up"]
    (head,) = (r for r in found.rows if (r.path, r.kernel, r.tensor) == ("head", None, "output 0"))
    assert (head.status, head.own_error) == ("inherited", 0)
    assert head.error > 0.01


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_parents_own_code_is_blamed_on_the_parent(dtype):
    def without_residual(self, x, scale=1.0):
        return self.down(self.act(self.up(self.norm(x)))) * scale

    model = toy()
    candidate = twin(model, dtype)
    candidate.blocks[1].forward = types.MethodType(without_residual, candidate.blocks[1])
    found = opscope.compare(model, candidate, TOKENS)
    assert_fault(found, "blocks.1", "aten.add is missing")
    line = inspect.getsourcelines(Block.forward)[1] + 1
    assert found.finding.source.endswith(f"models.py:{line}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("plant", "path", "cause"),
    [
        (lambda m: m.blocks[1].up.weight.data.mul_(1.05), "blocks.1.up", "times 1.05"),
        (lambda m: m.blocks[0].up.weight.data.zero_(), "blocks.0.up", "all zeros"),
        (lambda m: setattr(m.blocks[1].norm, "eps", 0.5), "blocks.1.norm", "eps is 0.5, not 0.001"),
        (lambda m: setattr(m.blocks[0].down, "bias", None), "blocks.0.down", "bias is missing"),
        (lambda m: setattr(m.blocks[1], "act", nn.GELU()), "blocks.1.act", "a GELU, not a ReLU"),
        (lambda m: m.blocks.pop(1), "blocks.1", "blocks.1 (Block) is missing"),
        (lambda m: m.blocks.append(twin(m.blocks[0], m.head.weight.dtype)), "blocks.2", "is extra"),
        (
            lambda m: setattr(m, "head", nn.Linear(8, 7, dtype=m.head.weight.dtype)),
            "head",
            "[7, 8]",
        ),
    ],
)
def test_the_cause_is_named(dtype, plant, path, cause):
    model = toy()
    candidate = twin(model, dtype)
    plant(candidate)
    assert_fault(opscope.compare(model, candidate, TOKENS), path, cause)


def test_a_transposed_weight_is_called_that():
    model = lively("llama")
    candidate = twin(model, torch.bfloat16)
    weight = candidate.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.data.T.contiguous()
    found = opscope.compare(model, candidate, {"input_ids": IDS})
    assert_fault(found, "model.layers.1.self_attn.o_proj", "as if transposed")
    assert found.finding.kernel == "aten.mm"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_attention_scale_is_found_across_implementations(dtype):
    model = lively("llama", attn_implementation="sdpa")
    candidate = lively("llama", attn_implementation="eager").to(dtype)
    assert opscope.compare(model, candidate, {"input_ids": IDS}).verdict == "rounding"
    assert opscope.compare(candidate, model, {"input_ids": IDS}).verdict == "rounding"
    candidate.model.layers[1].self_attn.scaling *= 1.5
    found = opscope.compare(model, candidate, {"input_ids": IDS})
    assert_fault(found, "model.layers.1.self_attn", "scaling is")
    assert any("scaled_dot_product" in name for name in found.unmatched["reference"])


def test_an_overflow_is_a_fault():
    model = toy()
    model.blocks[1].up.weight.data *= 6e4
    model.blocks[1].norm.weight.data *= 10
    found = opscope.compare(model, twin(model, torch.float16), TOKENS)
    assert_fault(found, "blocks.1.up", "float16 overflows")


def test_cancellation_widens_the_bound():
    class Cancelling(nn.Module):
        def forward(self, x):
            return (x + 30) - 30

    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    found = opscope.compare(Cancelling(), Cancelling(), x, candidate_inputs=x.bfloat16())
    assert found.verdict == "rounding"
    # Numbers near 30 are 1/8 apart, so the error is uniform within 1/16.
    assert found.rows[0].own_error == pytest.approx(1 / 8 / 12**0.5, rel=0.15)


def test_different_inputs_are_named():
    model = toy()
    found = opscope.compare(model, twin(model), TOKENS, candidate_inputs=TOKENS.flip(1))
    assert_fault(found, "", "inputs already differ")


def test_a_candidate_that_raises_is_traced():
    model = toy()
    candidate = twin(model)
    candidate.blocks[1].act.register_forward_hook(lambda *_: 1 / 0)
    assert_fault(opscope.compare(model, candidate, TOKENS), "blocks.1.act", "ZeroDivisionError")
    with pytest.raises(ZeroDivisionError):
        opscope.compare(candidate, model, TOKENS)


def test_dropout_is_named():
    model = lively("gpt2")
    found = opscope.compare(model, twin(model).train(), {"input_ids": IDS})
    assert_fault(found, "transformer.drop", "dropout")

    def reseeded(model):
        torch.manual_seed(99)
        model(IDS)

    model.train()
    assert opscope.compare(model, twin(model), {"input_ids": IDS}).verdict == "identical"
    found = opscope.compare(model, twin(model), {"input_ids": IDS}, candidate_inputs=reseeded)
    assert (found.verdict, found.culprit) == ("differs", None)
    assert "dropout" in found.cause


@pytest.mark.parametrize("training", [False, True])
def test_the_models_are_left_as_they_were(training):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 4, 3))
    model.train(training)
    candidate, x = twin(model, torch.bfloat16), torch.randn(4, 3, 8, 8)
    before, random_state = twin(model).state_dict(), torch.get_rng_state()
    assert opscope.compare(model, candidate, x, backward=True).verdict == "rounding"
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


def test_autocast_is_rounding():
    def under_autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(input_ids=IDS)

    model, inputs = lively("llama"), {"input_ids": IDS}
    assert (
        opscope.compare(model, model, inputs, candidate_inputs=under_autocast).verdict == "rounding"
    )
    candidate = scaled(twin(model), "model.layers.0.mlp.up_proj")
    found = opscope.compare(model, candidate, inputs, candidate_inputs=under_autocast)
    assert_fault(found, "model.layers.0.mlp.up_proj")


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_transformer(training):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(training)
    inputs = {
        "src": torch.randn(2, 6, 32),
        "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4]]),
    }
    assert opscope.compare(model, twin(model, torch.bfloat16), inputs).verdict == "rounding"
    candidate = twin(model)
    candidate.layers[1].linear1.weight.data *= 1.1
    found = opscope.compare(model, candidate, inputs)
    assert_fault(found, "layers.1.linear1", "weight differs")


def test_adding_like_terms_one_by_one_is_rounding():
    class OneByOne(nn.Linear):
        def forward(self, x):
            terms = (x[:, None] * self.weight).detach().numpy()
            return torch.from_numpy(terms.cumsum(-1)[..., -1].copy())

    torch.manual_seed(0)
    model, candidate = nn.Linear(16384, 16, bias=False), OneByOne(16384, 16, bias=False)
    candidate.weight.data = model.weight.data.abs_()
    inputs = torch.rand(2, 16384)
    assert opscope.compare(model, candidate, inputs).verdict == "rounding"
    assert_fault(opscope.compare(model, scaled(candidate, "", 1.0001), inputs), "")


def test_four_bit_weights_are_told_to_declare_themselves():
    model = toy(width=64)
    candidate = twin(model)
    weight = candidate.blocks[0].up.weight.data
    step = weight.abs().amax(1, keepdim=True) / 7
    weight.copy_((weight / step).round() * step)
    assert_fault(opscope.compare(model, candidate, TOKENS), "blocks.0.up", "declare its precision")


def test_declared_quantisation_is_rounding():
    model = toy(width=64)
    candidate = twin(model)
    for block in candidate.blocks:
        step = block.up.weight.data.abs().max() / 127
        block.up.weight.data = (block.up.weight.data / step).round() * step
    assert_fault(opscope.compare(model, candidate, TOKENS), "blocks.0.up", "declare its precision")
    declared = {"*.up": "int8-weights"}
    found = opscope.compare(model, candidate, TOKENS, precision=declared)
    assert found.verdict == "rounding"
    assert "int8-weights explains them" in str(found)
    found = opscope.compare(
        model, scaled(candidate, "blocks.1.up", 1.05), TOKENS, precision=declared
    )
    assert_fault(found, "blocks.1.up")


@pytest.mark.filterwarnings("ignore")
def test_torchs_quantised_modules_declare_themselves():
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = torch.backends.quantized.supported_engines[0]
    model = toy(width=64).eval()
    candidate = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    found = opscope.compare(model, candidate, TOKENS)
    assert found.verdict == "rounding"
    assert "int8 explains them" in str(found)
    assert not any(" input " in name for name in found.unmatched["candidate"])
    assert_fault(opscope.compare(model, scaled(candidate, "head", 1.2), TOKENS), "head")


def test_only_and_ignore_choose_what_is_judged():
    model = toy()
    candidate = scaled(scaled(twin(model), "blocks.0.up"), "blocks.1.down")
    assert_fault(opscope.compare(model, candidate, TOKENS, only="in:blocks.1"), "blocks.1.down")
    assert_fault(opscope.compare(model, candidate, TOKENS, ignore="*.up"), "blocks.1.down")
    assert_rounding(opscope.compare(model, candidate, TOKENS, ignore=["*.up", "*.down"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"only": "blocks.0.upp"},
            'only: "blocks.0.upp" matches no compared op; closest is "blocks.0.up"',
        ),
        ({"precision": "int88"}, 'precision: "int88" is no format; closest is "int8"'),
        ({"precision": {"haed": "int8"}}, 'closest is "head"'),
        ({"names": {"head": "nothing"}}, '"nothing" is in no path of the candidate'),
        ({"names": 3}, "names: a int is no name map"),
        ({"candidate_inputs": lambda model: None}, "did not call the model"),
    ],
)
def test_bad_options_are_refused(options, message):
    model = toy()
    with pytest.raises(opscope.InputError) as raised:
        opscope.compare(model, model, TOKENS, **options)
    assert message in str(raised.value)


def test_the_assertion_carries_the_answer():
    model = toy()
    assert opscope.assert_close(model, twin(model, torch.bfloat16), TOKENS).verdict == "rounding"
    with pytest.raises(AssertionError, match="rounding"):
        opscope.assert_close(model, twin(model, torch.bfloat16), TOKENS, exact=True)
    with pytest.raises(AssertionError, match=r"fault: blocks\.1\.up \(Linear\)"):
        opscope.assert_close(model, scaled(twin(model), "blocks.1.up"), TOKENS)


class Returning(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.linear, self.finish = toy().head, finish

    def forward(self, x):
        return self.finish(self.linear(x))


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (lambda y: None, "output 0 is missing"),
        (lambda y: (y,), "output 1 is missing"),
        (lambda y: (y, y[:1]), "the shape of output 1"),
        (lambda y: (y.long(), -y), "output 0 is int64"),
    ],
)
def test_a_result_that_cannot_be_compared_is_a_fault(finish, cause):
    found = opscope.compare(Returning(lambda y: (y, -y)), Returning(finish), torch.ones(3, 8))
    assert_fault(found, "", cause)


def test_a_lost_gradient_is_a_fault():
    model = toy()
    detached, frozen = twin(model), twin(model)
    detached.blocks[1].up.register_forward_hook(lambda module, x, y: y.detach())
    frozen.blocks[0].up.bias.requires_grad_(False)
    found = opscope.compare(model, detached, TOKENS, backward=True)
    assert (found.verdict, found.finding.phase) == ("fault", "backward")
    assert found.culprit == "blocks.1.up"
    assert_fault(opscope.compare(model, frozen, TOKENS, backward=True), "blocks.0.up", "frozen")


class Attention(nn.Module):
    def __init__(self, fill, scale=0.25):
        super().__init__()
        self.softmax, self.forward = nn.Softmax(-1), lambda x: self.attend(x, fill, scale)

    def attend(self, x, fill, scale):
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return self.softmax((x @ x.T * scale).masked_fill(future, fill)) @ x


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e7, -torch.inf])
def test_a_mask_hides_no_fault_and_is_none(dtype, fill):
    x = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))
    options = {"inputs": x, "candidate_inputs": x.to(dtype)}
    assert_fault(opscope.compare(Attention(fill), Attention(fill, 0.3), **options), "")
    if fill != -3e7:
        assert_rounding(opscope.compare(Attention(-1e9), Attention(fill), **options))


def test_one_massive_activation_hides_no_fault():
    model = toy(width=64)
    model.word_embedding.weight.data[1, 0] = 3000
    candidate = twin(model, torch.bfloat16)
    assert_rounding(opscope.compare(model, candidate, TOKENS))
    candidate.blocks[0].register_forward_hook(lambda module, x, y: x[0])
    assert_fault(opscope.compare(model, candidate, TOKENS), "blocks.0")


def test_gradients_that_are_summed_in_16_bits_are_rounding():
    model = toy(width=16)
    tokens = torch.randint(3, (8, 256), generator=torch.Generator().manual_seed(0))
    assert_rounding(opscope.compare(model, twin(model, torch.bfloat16), tokens, backward=True))


def test_a_changed_buffer_is_named():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval()
    model[1].running_var += 1
    candidate = twin(model)
    candidate[1].running_var *= 2
    assert_fault(opscope.compare(model, candidate, torch.ones(2, 4)), "1", "running_var")


def test_a_cache_in_a_module_is_put_back():
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.past, self.steps = [], 0

        def forward(self, x):
            self.past.append(super().forward(x))
            self.steps += 1
            return sum(self.past) * self.steps

    model = Remembering()
    assert_rounding(opscope.compare(model, twin(model, torch.bfloat16), torch.randn(4, 8)))
    assert (model.past, model.steps) == ([], 0)


def test_inputs_that_are_part_of_a_graph_are_not_written_to():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 2))
    hidden = torch.tensor([[-1.0, 1.0]], requires_grad=True) * 2
    assert opscope.compare(model, twin(model), hidden).verdict == "identical"
    assert hidden.tolist() == [[-2.0, 2.0]]
