"""Large relative errors that are no fault: a gradient that cancels, and an emulated format."""

import pytest
import torch
from faults import assert_fault, assert_rounding, recorded, scaled, twin
from models import TOKENS, toy
from ruled import rules_file, section
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import opscope


class Attention(nn.Module):
    """A softmax takes no notice of the keys' bias, so that its gradient is zero."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + scaled_dot_product_attention(self.query(x), self.key(x), x)


def trained(folder, model, depth, backend):
    x = torch.randn(1, 2, 9, 32, generator=torch.Generator().manual_seed(0))
    with sdpa_kernel(backend), opscope.dump(model, folder, backward=True, depth=depth):
        model(x).square().mean().backward()
    return folder


@pytest.mark.parametrize("depth", ["module", "layer"])
def test_the_gradient_of_a_keys_bias_is_only_noise(tmp_path, depth):
    torch.manual_seed(0)
    model = nn.Sequential(Attention(), Attention())
    fused = trained(tmp_path / "fused", twin(model), depth, SDPBackend.FLASH_ATTENTION)
    found = opscope.diff(fused, trained(tmp_path / "plain", twin(model), depth, SDPBackend.MATH))
    assert_rounding(found)
    noise = [row for row in found.rows if row.error > 0.1]
    assert noise
    assert all("key" in row.name + row.tensor and "bias" in row.tensor for row in noise)
    assert found.rows[:2] != noise

    for name, spoil in (("key", lambda grad: grad + 1e-3), ("query", lambda grad: grad * 1.05)):
        wrong = twin(model)
        wrong[1].get_submodule(name).bias.register_hook(spoil)
        found = opscope.diff(fused, trained(tmp_path / name, wrong, depth, SDPBackend.MATH))
        assert found.verdict == "fault"
        assert name in found.culprit + found.finding.tensor


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "int8"])
def test_a_dump_under_rules_knows_their_format(tmp_path, recipe):
    model, settings = toy(width=32), {"task": "tensor"}
    spared = rules_file(tmp_path, section("head", DisableQuantizationLayer={}))

    def diff_of(name, candidate):
        with opscope.rules(candidate, spared, tmp_path / f"{name}-rules", recipe=recipe):
            run = recorded(tmp_path / name, candidate, TOKENS, settings=settings)
        return opscope.diff(plain, run, replay=model)

    plain = recorded(tmp_path / "plain", model, TOKENS, settings=settings)
    candidate = twin(model)
    assert diff_of("sound", candidate).verdict == "rounding"
    assert_fault(diff_of("faulty", scaled(twin(model), "head", 1.01)), "head")

    after = recorded(tmp_path / "after", scaled(candidate, "blocks.0.up", 1.01), TOKENS)
    assert_fault(opscope.diff(plain, after), "blocks.0.up")
