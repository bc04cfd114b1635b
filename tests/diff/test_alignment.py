import itertools

import pytest
import torch
from faults import IDS, assert_fault, assert_rounding, batch_for, lively, scaled, twin
from models import TOKENS, toy
from torch import nn

import opscope

DTYPES = [torch.float32, torch.bfloat16]
MLP = {
    "gpt2": "transformer.h.1.mlp.c_fc",
    "llama": "model.layers.1.mlp.up_proj",
    "t5": "decoder.block.1.layer.2.DenseReluDense.wi",
}


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def test_wrappers_are_seen_through():
    model = toy()
    candidate = twin(model)
    candidate.blocks[1] = Wrapper(candidate.blocks[1])
    candidate = Wrapper(candidate)
    assert opscope.compare(model, candidate, TOKENS).verdict == "identical"
    assert opscope.compare(candidate, model, TOKENS).verdict == "identical"
    found = opscope.compare(model, scaled(candidate, "inner.blocks.1.inner.up"), TOKENS)
    assert_fault(found, "blocks.1.up")
    assert found.finding.candidate_path == "inner.blocks.1.inner.up"


class Port(nn.Module):
    class Layer(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.ln, self.fc1, self.fc2 = block.norm, block.up, block.down

        def forward(self, hidden):
            return hidden + 0.5 * self.fc2(self.fc1(self.ln(hidden)).relu())

    def __init__(self, model):
        super().__init__()
        self.embed, self.out = model.word_embedding, model.head
        self.layers = nn.Sequential(*map(self.Layer, model.blocks))

    def forward(self, ids):
        return self.out(self.layers(self.embed(ids)))


NAMES = {"blocks": "layers", "norm": "ln", "up": "fc1", "down": "fc2", "head": "out"}


@pytest.mark.parametrize("names", [NAMES, {b: a for a, b in NAMES.items()}])
def test_a_name_map_pairs_a_port(names):
    model = toy()
    port = Port(twin(model, torch.bfloat16))
    found = opscope.compare(model, port, TOKENS, names=names)
    assert found.verdict == "rounding"
    assert {"word_embedding", "blocks.0.act"} <= set(found.unmatched["reference"])
    assert "embed" in found.unmatched["candidate"]
    found = opscope.compare(model, scaled(port, "layers.1.fc1"), TOKENS, names=names)
    assert_fault(found, "blocks.1.up")


def test_a_port_whose_parts_are_unpaired_is_judged_whole_and_says_so():
    model = toy()
    port = scaled(Port(twin(model)), "layers.1.fc1")
    assert_fault(opscope.compare(model, port, TOKENS), "", "name map")
    found = opscope.compare(model, port, TOKENS, names={"blocks": "layers"})
    assert_fault(found, "blocks.1", "name map")


def test_a_name_map_takes_wildcards():
    model = toy()
    port = scaled(Port(twin(model)), "layers.1.fc1")
    names = {"blocks.*.up": "layers.*.fc1", "blocks.*": "layers.*"}
    assert_fault(opscope.compare(model, port, TOKENS, names=names), "blocks.1.up")


def padded(side, positions=False):
    """Pad the first sequence, of 9 tokens, and the first 5 of the second to 12 slots."""
    ids, mask = torch.zeros(2, 12, dtype=torch.long), torch.zeros(2, 12, dtype=torch.long)
    for row, length in enumerate((9, 5)):
        slots = slice(12 - length, 12) if side == "left" else slice(0, length)
        ids[row, slots], mask[row, slots] = IDS[row, :length], 1
    extra = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if positions else {}
    return {"input_ids": ids, "attention_mask": mask, **extra}


def one_by_one(model):
    model(input_ids=IDS[:1])
    model(input_ids=IDS[1:, :5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("unpadded", [one_by_one, {"input_ids": IDS[1:, :5]}])
def test_padded_against_unpadded(dtype, family, side, unpadded):
    model = lively(family)
    candidate, batch = twin(model, dtype), padded(side, positions=True)
    assert_rounding(opscope.compare(model, candidate, unpadded, candidate_inputs=batch))
    assert_rounding(opscope.compare(model, candidate, batch, candidate_inputs=unpadded))
    found = opscope.compare(model, scaled(candidate, MLP[family]), unpadded, candidate_inputs=batch)
    assert_fault(found, MLP[family])


def test_left_padding_without_positions_hurts_only_a_learnt_table():
    for family, verdict in (("llama", "rounding"), ("gpt2", "fault")):
        model = lively(family)
        found = opscope.compare(model, model, one_by_one, candidate_inputs=padded("left"))
        assert found.verdict == verdict, found
    assert_fault(found, "transformer", "position_ids")


def test_a_forgotten_mask_is_a_fault():
    model, batch = lively("llama"), padded("left")
    found = opscope.compare(model, model, batch, candidate_inputs={"input_ids": batch["input_ids"]})
    assert_fault(found, "model.layers.0.self_attn", "attention_mask is missing")


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_with_no_mask_is_named(side):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)).eval()
    alone = {"input_ids": IDS[:1], "attention_mask": torch.ones_like(IDS[:1])}
    unmasked = {"input_ids": padded(side)["input_ids"]}
    found = opscope.compare(model, model, alone, candidate_inputs=unmasked)
    assert found.verdict == "fault"
    assert "no attention_mask" in found.cause


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_two_attentions_leave_in_the_padding_is_no_fault(dtype):
    model = lively("llama", attn_implementation="eager")
    candidate = lively("llama", attn_implementation="sdpa").to(dtype)
    assert opscope.compare(model, candidate, padded("left")).verdict == "rounding"


def stepwise(family):
    stream = "decoder_input_ids" if family == "t5" else "input_ids"
    batch = batch_for(family)

    def run(model):
        tokens, cache = batch[stream], {}
        for part in (tokens[:, :3], *tokens[:, 3:].split(1, dim=1)):
            result = model(**batch | {stream: part} | cache, use_cache=True)
            cache = {"cache": result.cache}

    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_cached_decoding_against_a_full_forward(dtype, family):
    model, full = lively(family), batch_for(family)
    candidate = twin(model, dtype)
    assert_rounding(opscope.compare(model, candidate, full, candidate_inputs=stepwise(family)))
    assert_rounding(opscope.compare(model, candidate, stepwise(family), candidate_inputs=full))

    # This one goes wrong only when it decodes.
    hook = lambda module, inputs, y: y * 1.05 if y.shape[1] == 1 else y  # noqa: E731
    candidate.get_submodule(MLP[family]).register_forward_hook(hook)
    found = opscope.compare(model, candidate, full, candidate_inputs=stepwise(family))
    assert_fault(found, MLP[family])
    assert found.finding.round == 1


def generate(model, **settings):
    return model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4, **settings)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_generation_updates_each_cache_once(family):
    model = lively(family)
    assert opscope.compare(model, twin(model, torch.bfloat16), generate).verdict == "rounding"
    uncached = lambda model: generate(model, use_cache=False)  # noqa: E731
    found = opscope.compare(model, model, uncached, candidate_inputs=generate)
    assert_rounding(found)
    steps = [row.round for row in found.rows if row.path == MLP[family] and not row.kernel]
    assert steps.count(0) == steps.count(3)  # Though the reference makes the first four times.


def off_in_the_last_step(model, path):
    """Return a twin whose module is 5% off when it makes the fourth new token."""
    candidate, calls = twin(model), itertools.count(1)
    hook = lambda module, inputs, y: y if next(calls) % 4 else y * 1.05  # noqa: E731
    candidate.get_submodule(path).register_forward_hook(hook)
    return candidate


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_every_step_is_compared_between_generations_with_and_without_a_cache(family):
    model = lively(family)
    found = opscope.compare(
        model,
        off_in_the_last_step(model, "lm_head"),
        lambda model: generate(model, min_new_tokens=4, use_cache=False),
        candidate_inputs=lambda model: generate(model, min_new_tokens=4),
    )
    assert_fault(found, "lm_head")
    assert found.finding.round == 3


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_generating_in_a_padded_batch_against_generating_alone(family):
    model, steps = lively(family), {"min_new_tokens": 4, "max_new_tokens": 4}
    batch = padded("right" if family == "t5" else "left")
    alone = lambda model: model.generate(IDS[1:, :5], **steps)  # noqa: E731
    together = lambda model: model.generate(**batch, **steps)  # noqa: E731
    assert_rounding(opscope.compare(model, model, alone, candidate_inputs=together))
    assert_rounding(opscope.compare(model, model, together, candidate_inputs=alone))
    for path in (MLP[family], "lm_head"):
        candidate = off_in_the_last_step(model, path)
        found = opscope.compare(model, candidate, alone, candidate_inputs=together)
        assert_fault(found, path)
        assert found.finding.round == 3


def test_generation_against_a_full_forward():
    model = lively("llama")
    full = {"input_ids": generate(model)}
    assert_rounding(opscope.compare(model, model, full, candidate_inputs=generate))
    found = opscope.compare(model, scaled(twin(model), "lm_head"), full, candidate_inputs=generate)
    assert_fault(found, "lm_head")


def test_sampling_is_named():
    def sampling(seed):
        return lambda model: (torch.manual_seed(seed), generate(model, do_sample=True))

    model = lively("llama")
    found = opscope.compare(model, model, sampling(1), candidate_inputs=sampling(2))
    assert found.verdict == "differs"
    assert "sampling" in found.cause


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.05


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_backward(dtype, family):
    model = lively(family)
    batch = batch_for(family)
    batch["labels"] = batch.get("decoder_input_ids", IDS).contiguous()
    candidate = twin(model, dtype)
    assert_rounding(opscope.compare(model, candidate, batch, backward=True))

    candidate.get_submodule(MLP[family]).register_forward_hook(
        lambda m, x, y: WrongGradient.apply(y)
    )
    assert_rounding(opscope.compare(model, candidate, batch))
    found = opscope.compare(model, candidate, batch, backward=True)
    assert_fault(found, MLP[family])
    assert found.finding.phase == "backward"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_either_side(reentrant):
    model = lively("llama").train()
    other = twin(model)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = {"input_ids": IDS, "labels": IDS, "use_cache": False}
    assert_rounding(opscope.compare(model, twin(other, torch.bfloat16), batch, backward=True))
    assert_rounding(opscope.compare(other, twin(model, torch.bfloat16), batch, backward=True))


def spoiling(graph, example_inputs):
    """A compiler that gets LayerNorm's eps wrong."""
    for node in graph.graph.nodes:
        if node.target is nn.functional.layer_norm and node.args[-1] == 0.002:
            node.args = (*node.args[:-1], 0.5)
    graph.recompile()
    return graph.forward


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_candidate_is_narrowed_down(in_place):
    def compiled(model, backend):
        torch.compiler.reset()
        return (
            (model.compile(backend=backend), model)[1]
            if in_place
            else torch.compile(model, backend=backend)
        )

    model = toy()
    model.blocks[1].norm.eps = 0.002
    assert opscope.compare(model, compiled(twin(model), "eager"), TOKENS).verdict == "identical"
    found = opscope.compare(model, compiled(twin(model), spoiling), TOKENS)
    assert_fault(found, "blocks.1.norm")
    assert "narrowed down" in str(found)


def test_compiled_code_that_did_not_run_compiled_is_never_identical():
    model = toy()
    with torch.compiler.set_stance("force_eager"):
        found = opscope.compare(model, torch.compile(twin(model), backend="eager"), TOKENS)
    assert found.verdict == "differs"
    assert "ran uncompiled" in str(found)
