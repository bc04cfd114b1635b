"""The section for a dump, ours or another tool's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from faults import recorded
from models import LAYERS, TOKENS, toy
from sections import Seen, html_of

import opscope
from opscope.api.runs import open_store
from opscope.store.schema import SCHEMAS
from opscope.store.writer import RunWriter
from opscope.values.overview import totals_of

SAMPLES = Path(__file__).parents[1] / "store" / "samples" / "v1"
TREE = "Model tree"


def rms(*tensors):
    return torch.cat([t.detach().flatten() for t in tensors]).double().square().mean().sqrt().item()


def test_the_tree_and_the_charts_hold_what_torch_computes(cli, out):
    model, outputs, weight_grads = toy(), [], []
    with opscope.dump(model, out, depth="kernel", backward=True):
        for tokens in (TOKENS, TOKENS[:1] // 2):
            hook = model.blocks[1].register_forward_hook(lambda *seen: outputs.append(seen[2]))
            loss = model(tokens).square().sum()
            outputs[-1].retain_grad()
            model.zero_grad()
            loss.backward()
            weight_grads.append(model.head.weight.grad)
            hook.remove()

    seen, values = Seen(out), torch.cat([output.detach().flatten() for output in outputs])
    assert [row["op"] for row in seen.rows(TREE) if not row["depth"]] == [".", *LAYERS]
    block = seen.row(TREE, "blocks.1")
    assert (block["type"], block["shape"], block["calls"]) == ("Block", "2x3x8", 2)
    found = [block[key] for key in ("min", "max", "mean", "RMS", "grad RMS")]
    wanted = [values.min(), values.max(), values.mean(), rms(values)]
    assert found == pytest.approx([*map(float, wanted), rms(*(o.grad for o in outputs))], rel=1e-5)
    weight = next(row for row in seen.rows(TREE) if (row["name"], row["op"]) == ("head", "weight"))
    assert weight["grad RMS"] == pytest.approx(rms(*weight_grads))
    for name in ("blocks.0.up/aten.addmm", "blocks.0.up/aten.mm@backward"):
        assert seen.row(TREE, name)["depth"] == 2

    peaks = seen.series("Values by depth", "largest magnitude")
    assert (list(peaks), peaks["blocks.1"]) == (LAYERS, values.abs().max().item())
    for title, tensors in (("Values", outputs), ("Gradients", [o.grad for o in outputs])):
        by_round = seen.series(f"{title} by round", "blocks.1")
        assert by_round == pytest.approx(dict(enumerate(map(rms, tensors))))
    assert "No output has NaN" in seen.said
    assert all(cli(*words).stdout for words in seen.commands())


def test_the_first_nan_is_marked_and_selects_its_layer_everywhere(cli, browse, out, tmp_path):
    model = toy()
    with opscope.dump(model, out), torch.no_grad():
        for factor in (1, 100, torch.nan):
            model.blocks[1].up.weight.data[0] *= factor
            model(TOKENS)

    seen = Seen(out)
    tones = {row["name"]: row["tone"] for row in reversed(seen.rows(TREE))}
    assert [tones[name] for name in ("blocks.0", "blocks.1.up", "head")] == [None, "bad", "warn"]
    assert seen.row(TREE, "blocks.1.up")["NaN"] == TOKENS.numel()
    assert "The first output with NaN or +Inf is blocks.1.up@round=2" in seen.said
    assert list(seen.series("Values by depth", "NaN or +Inf")) == ["blocks.1", "head"]
    assert list(seen.series("Values by round", "first NaN or +Inf")) == [2]
    assert "blocks.1.up" in cli(*seen.commands()[0]).stdout

    cli("report", out, "-o", "page.html")
    with browse(tmp_path / "page.html") as report:
        assert report.row(TREE, "blocks.1.up").first.is_visible()
        report.click_mark("Values by depth", LAYERS.index("blocks.0"))
        assert report.selected() == "blocks.0"
        assert report.lit("Values by round") == report.lit("Values by layer and round") == 1


@pytest.mark.parametrize(
    ("only", "layers"),
    [("*.up", ["blocks.0.up", "blocks.1.up"]), ("head/*,blocks.0/*", ["blocks.0", "head"])],
)
def test_a_filtered_dump_is_drawn_by_what_it_has(out, only, layers):
    recorded(out, toy(), TOKENS, settings={"only": only})
    assert list(Seen(out).series("Values by depth", "RMS")) == layers


def test_the_first_nan_is_that_of_the_earliest_round_on_any_rank(tmp_path):
    bad = np.full(2, np.nan)
    np.savez(tmp_path / "ranks.npz", **{"a@round=5@rank=0": bad, "b@round=2@rank=1": bad})
    assert "+Inf is b@round=2@rank=1" in Seen(tmp_path / "ranks.npz").said
    assert totals_of(open_store(tmp_path / "ranks.npz")).first_non_finite == "b@round=2@rank=1"


def test_an_empty_run_and_a_killed_one_say_so(out, tmp_path):
    model = toy()
    with opscope.dump(model, tmp_path / "empty"):
        pass
    assert "No op was recorded" in html_of(tmp_path / "empty")
    with opscope.dump(model, out):
        model(TOKENS)
        shutil.copytree(out, tmp_path / "killed")
    killed = Seen(tmp_path / "killed")
    assert "did not finish" in killed.section.notices[0]
    assert killed.rows(TREE) == Seen(out).rows(TREE)


def test_a_watch_shows_its_origin_and_the_growth_before_it(out):
    model = toy()
    with pytest.raises(FloatingPointError), opscope.dump(model, out, until_nan=True):  # noqa: PT012
        for _ in range(9):
            model(TOKENS)
            model.head.weight.data = 1e9 * model.head.weight.data.abs()
            model.word_embedding.weight.data *= 10
    origin = json.loads((out / "origins" / "rank-0.json").read_text())
    seen = Seen(out)
    assert seen.section.remarks[0].name == origin["name"]
    assert any(row["tone"] == "bad" for row in seen.rows(f"The tensors of {origin['name']}"))
    heat = seen.cards["Values by layer and round"]
    assert heat.values[heat.rows.index("word_embedding")][2] == pytest.approx(
        100 * toy().word_embedding(TOKENS).abs().max().item()
    )
    assert "Growth by round" in seen.cards

    with opscope.dump(model := toy(), out, until_nan=True, force=True):
        model(TOKENS)
    assert Seen(out).said == "No NaN or Inf in 1 round."


@pytest.mark.parametrize("name", ["", "until-nan"])
def test_the_first_formats_are_shown(name):
    run = opscope.load_run(SAMPLES / name)
    assert "<table>" in run._repr_html_()
    assert len(run.to_pandas()) == run.table("tensors").num_rows > 0


def test_named_tensors_make_a_tree(tmp_path):
    x = np.array([[3, -4, np.inf]], np.float32)
    tensors = {"h.0.mlp": x, "h.0": 2 * x[:, :2], "h.1.input": x, "ids": np.arange(4), "no": x[:0]}
    np.savez(tmp_path / "port.npz", **tensors)
    seen = Seen(tmp_path / "port.npz")
    mlp = seen.row(TREE, "h.0.mlp")
    assert (mlp["depth"], mlp["mean"], mlp["Inf"], mlp["tone"]) == (1, -0.5, 1, "bad")
    assert mlp["RMS"] == pytest.approx(12.5**0.5)
    assert seen.row(TREE, "h.1")["type"] == "(input)"
    assert seen.series("Values by depth", "largest magnitude") == {"h.0": 8, "ids": 3, "no": None}


def test_an_msprobe_dump_has_a_column_for_each_step(tmp_path):
    for step in (3, 7):
        tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4]}
        tensor |= {"Max": step, "Min": -1, "Mean": 0.5, "Norm": 2 * step}
        data = {"Module.fc.Linear.forward.0": {"input_args": [], "output": [tensor]}}
        dump = {"task": "statistics", "level": "L0", "framework": "pytorch", "data": data}
        (folder := tmp_path / f"step{step}" / "rank0").mkdir(parents=True)
        (folder / "dump.json").write_text(json.dumps(dump))
    assert Seen(tmp_path).series("Values by round", "fc") == {3: 3, 7: 7}


def test_an_atb_tree_is_shown_down_to_its_kernels(shared_data):
    seen = Seen(shared_data / "atb" / "filter0")
    assert max(row["depth"] for row in seen.rows(TREE)) == 2
    assert ("Format", "atb") in seen.section.facts
    assert seen.row(TREE, "1_Edge")["tone"] == "warn"


def test_a_million_rows_of_several_ranks_make_a_small_page_that_keeps_a_spike(out):
    layers, rounds, ranks = 250, 2000, 2
    count, paths = layers * rounds, pa.array([f"layers.{n}" for n in range(layers)])
    for rank in range(ranks):
        RunWriter(out, "dump", 1 << 40).close("complete")
        peaks = np.random.default_rng(rank).uniform(1, 2, count)
        peaks[1234 * layers + 77] *= 1000**rank
        same = {
            "phase": "forward",
            "role": "output",
            "dtype": "float32",
            "shape": [4],
            "rank": rank,
        }
        same |= dict.fromkeys(("call", "index", "nan_count", "inf_count", "neg_inf_count"), 0)
        row = pa.Table.from_pylist([same], SCHEMAS["tensors"]).take(np.zeros(count, int))
        varied = {
            "path": paths.take(np.arange(count) % layers),
            "round": np.arange(count) // layers,
        }
        varied |= {"min": -peaks, "max": peaks, "mean": 0 * peaks, "l2_norm": 2 * peaks}
        (out / "tensors").mkdir(exist_ok=True)
        table = pa.table({name: varied.get(name, row[name]) for name in row.column_names})
        pq.write_table(table, out / "tensors" / f"rank-{rank}.parquet")

    seen, spike = Seen(out), peaks.max()
    assert seen.row(TREE, "layers.77")["calls"] == rounds * ranks
    for along, at in (("round", 1234), ("rank", 1)):
        heat = seen.cards[f"Values by layer and {along}"]
        column = np.searchsorted(heat.columns, at, side="right") - 1
        assert heat.values[heat.rows.index("layers.77")][column] == spike
    assert max(seen.series("Values by round", "layers.77").values()) == pytest.approx(spike)
    assert "Aggregated" in seen.cards["Values by round"].note
    assert "The output of layers.77 grows most" in seen.said
    assert len(html_of(out)) < 8e6
