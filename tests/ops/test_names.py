"""Selectors, and the layers and ids that they refer to."""

import contextlib

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import TOKENS, column, hugging_face, rows, toy
from torch import nn

import opscope
from opscope.api.runs import open_store
from opscope.ops.identity import path_name
from opscope.ops.selector import parse_selectors
from opscope.values.listing import list_tensors


class Awkward(nn.Module):
    """Names full of selector syntax, a module called twice, and kernels in the root."""

    def __init__(self):
        super().__init__()
        names = ["a/b", "a#1", "x@y, *", "%2F", "re:[", "-é\n", "a"]
        self.parts = nn.ModuleDict({name: nn.Tanh() for name in names})
        self.twice = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        for part in self.parts.values():
            x = part(x)
        return self.twice(self.twice(x)) * 2 * 3


def test_every_printed_name_selects_just_its_op(tmp_path):
    model = Awkward()

    def record(name, **options):
        with opscope.dump(model, tmp_path / name, **options) as out:
            for _ in range(2):
                model(torch.ones(1, 2)).sum().backward()
                model.zero_grad()
        return out

    def identity(row):
        return tuple(row[key] for key in ("path", "kernel", "phase", "round", "call", "rank"))

    whole = record("whole", depth="kernel", backward=True)
    printed = {
        row["op"]: identity(row) for row in list_tensors(open_store(whole), (), None, False).rows
    }
    assert sorted(printed.values(), key=repr) == sorted(map(identity, rows(whole, "ops")), key=repr)
    assert "twice/aten.mm#1@forward@round=1" in printed
    for number, (name, op) in enumerate(printed.items()):
        assert list(map(identity, rows(record(str(number), only=name), "ops"))) == [op], name


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("blocks.1", ["blocks.1"]),
        (".", [""]),
        ("head, word_embedding", ["word_embedding", "head"]),
        ("*.up", ["blocks.0.up", "blocks.1.up"]),
        ("blocks.?", ["blocks.0", "blocks.1"]),
        ("in:blocks.1", ["blocks.1", *(f"blocks.1.{n}" for n in ("norm", "up", "act", "down"))]),
        (r"re:0\.[a-z]{2,3}$", ["blocks.0.up", "blocks.0.act"]),
        ("has:1.do", ["blocks.1.down"]),
        ("name:WORD", ["word_embedding"]),
        ("name:layern", ["blocks.0.norm", "blocks.1.norm"]),
        ("id:2_1", ["blocks.1.up"]),
        ("id:1_4", ["blocks.0/aten.mul"]),
        (
            "layer:1@round=0",
            ["blocks.1", *(f"blocks.1.{n}" for n in ("norm", "up", "act", "down"))],
        ),
        ("*/aten.relu_", ["blocks.0.act/aten.relu_", "blocks.1.act/aten.relu_"]),
        ("head/mm@rank=0@device=cpu", ["head/aten.mm"]),
    ],
)
def test_selectors(out, only, expected):
    model = toy()
    with opscope.dump(model, out, only=only):
        model(TOKENS)
    assert ["/".join(filter(None, (r["path"], r["kernel"]))) for r in rows(out, "ops")] == expected


def test_a_round_range_skips_the_warm_up(out):
    model = toy()
    with opscope.dump(model, out, only="@round=2-3"):
        for _ in range(5):
            model(TOKENS)
    assert column(out, "round", path="head") == [2, 3]


@pytest.mark.parametrize(
    ("only", "notice"),
    [
        ("head/aten.mmm", '"head/aten.mmm" matches no op; closest is "head/aten.mm"'),
        ("blocks", '"blocks" is a list and never runs; try "in:blocks"'),
        ("head@round=7", '"head" exists, but did not run in the rounds and phases asked for'),
        ("name:Linaer", 'the closest name is "Linear"'),
    ],
)
def test_a_selector_that_never_matched_says_so(out, capsys, only, notice):
    model = toy()
    with opscope.dump(model, out, only=["word_embedding", only]):
        model(TOKENS)
    (recorded,) = opscope.load_run(out).notices
    assert notice in recorded
    assert notice in capsys.readouterr().err


def stage(count):
    return nn.Sequential(*(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(count)))


def holder(**children):
    class Holder(nn.Module):
        def forward(self):
            pass

    module = Holder()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: nn.Linear(2, 2), ""),
        (mlp, "0 1 2"),
        (lambda: nn.Sequential(mlp(), mlp()), "0 1"),
        (lambda: holder(net=mlp()), "net.0 net.1 net.2"),
        (
            lambda: holder(layer1=stage(2), layer2=stage(1), head=mlp()),
            "layer1.0 layer1.1 layer2.0 head",
        ),
        (
            lambda: holder(embed=nn.Embedding(2, 2), blocks=nn.Sequential(mlp(), mlp())),
            "embed blocks.0 blocks.1",
        ),
        (
            lambda: holder(
                body=nn.ModuleDict({"wte": nn.Embedding(2, 2), "h": nn.ModuleList([mlp()])}),
                head=mlp(),
            ),
            "body.wte body.h.0 head",
        ),
        (
            lambda: hugging_face("llama"),
            "model.embed_tokens model.layers.0 model.layers.1 model.norm model.rotary_emb lm_head",
        ),
        (
            lambda: hugging_face("t5").encoder,
            "embed_tokens block.0 block.1 final_layer_norm dropout",
        ),
    ],
)
def test_layers_are_the_outermost_units(out, make, layers):
    with opscope.dump(make(), out):
        pass
    tree = opscope.load_run(out).manifest["model"]
    assert " ".join(unit["path"] for unit in tree if unit["level"] == "layer") == layers


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text("ab.*?[]/#@=:,%f0-+( \\é", max_size=12), st.sampled_from(["", "re:", "in:", "id:"]))
def test_any_text_is_a_selector_or_a_clear_error_and_any_path_has_a_name(text, kind):
    with contextlib.suppress(opscope.InputError):
        parse_selectors(kind + text)
    assume(text != ".")  # torch allows no such path.
    (selector,) = parse_selectors(path_name(text))
    assert (selector.path, selector.kernel) == (text, None)
