"""The section for a diff, live or saved, of every kind."""

import json
from pathlib import Path

import pytest
import torch
from faults import recorded, scaled, twin
from hypothesis import given, settings
from hypothesis import strategies as st
from models import LAYERS, TOKENS, toy
from profiles import Builder, Op
from ruled import logging, rules_file
from sections import Seen, html_of
from workload_files import sent, stored

import opscope

TESTS = Path(__file__).parents[1]
SAMPLES = TESTS / "report" / "samples" / "v1"
TREE, UP = "Model tree", "blocks.1.up"


def test_the_culprit_is_marked_in_every_view(browse, tmp_path):
    model, page = toy(), tmp_path / "diff.html"
    found = opscope.compare(model, scaled(twin(model), UP), TOKENS, backward=True, out=page)
    seen = Seen(found)
    assert [row["op"] for row in seen.rows(TREE) if not row["depth"]] == [".", *LAYERS]
    assert [row["name"] for row in seen.rows(TREE) if row["tone"] == "bad"] == [UP]
    planted = pytest.approx(0.03, rel=1e-3)
    assert seen.row(TREE, UP)["own"] == planted
    assert seen.series("Error by depth", "culprit") == {"blocks.1": planted}
    assert list(seen.series("Own against inherited error", "culprit").values()) == [planted]
    with torch.no_grad():
        right, wrong = model(TOKENS), scaled(twin(model), UP)(TOKENS)
    totals = seen.series("Error by depth", "total, as it leaves")
    assert totals["head"] == pytest.approx(((wrong - right).norm() / right.norm()).item(), rel=1e-3)
    assert f"Zero is drawn at y = {totals['blocks.0']:g}" in seen.cards["Error by depth"].note

    assert UP in found._repr_html_()
    assert found.to_pandas().loc[0, ["path", "status"]].tolist() == [UP, "fault"]
    with browse(page, "dark") as report:
        assert report.row(TREE, UP).is_visible()
        report.page.locator(".remarks li p").first.click()
        assert report.selected() == UP
        assert report.lit("Own against inherited error") >= 1


def test_a_saved_diff_shows_what_the_live_one_does_and_the_round_that_went_wrong(cli, tmp_path):
    for name, factor in (("a", 1), ("b", torch.nan)):
        with opscope.dump(model := toy(), tmp_path / name), torch.no_grad():
            for round in range(3):
                model.blocks[1].up.bias.data[0] *= factor if round == 2 else 1
                model(TOKENS)
    found = opscope.diff(tmp_path / "a", tmp_path / "b", out=tmp_path / "saved")
    seen = Seen(tmp_path / "saved")
    assert (seen.said, seen.cards) == (Seen(found).said, Seen(found).cards)
    assert Seen(tmp_path / "saved" / "diff.json").cards == seen.cards
    assert list(seen.series("Error by round", "culprit")) == [2]
    assert "NaN or Inf is drawn at" in seen.cards["Error by round"].note
    assert UP in cli(*seen.commands()[0]).stdout

    cli("diff", "a", "b", "-o", "diff.html", code=1)
    assert "Error by round" in (tmp_path / "diff.html").read_text()
    assert "--force" in cli("diff", "a", "b", "-o", "diff.html", code=2).stderr


def test_equal_runs_have_a_tree_and_what_is_unmatched(tmp_path):
    whole = recorded(tmp_path / "a", toy(), TOKENS)
    part = recorded(tmp_path / "b", toy(), TOKENS, settings={"depth": "layer"})
    seen = Seen(opscope.diff(whole, part))
    assert (seen.said[:9], list(seen.cards)) == ("identical", [TREE, "Unmatched"])
    assert seen.row("Unmatched", UP)["depth"] == 1


def drifting(folder):
    file = rules_file(folder, logging(stats=["l2_norm"], tensors=["output"]))
    for name, factor in (("a", 1), ("b", 1.5)):
        with opscope.rules(model := toy(), file, folder / name):
            for step in range(4):
                model.blocks[1].up.weight.data *= factor if step == 2 else 1
                model(TOKENS)
                opscope.step()


def sending(folder):
    for name, size in (("a", 1024), ("b", 2048)):
        sizes = {"blocks.0.up": 1024, UP: size}
        stored(folder / name, [sent("all_reduce", "tp", n, path) for path, n in sizes.items()])


def slowing(folder):
    for name, time_us in (("a", 100), ("b", 300)):
        profile = Builder(folder / name)
        for _ in range(6):
            profile.round([Op("blocks.0.up", "aten.mm", 100), Op(UP, "aten.mm", time_us)])
        profile.close()


@pytest.mark.parametrize("make", [drifting, sending, slowing])
def test_other_kinds_are_saved_shown_and_converted(make, tmp_path):
    make(tmp_path)
    found = opscope.diff(tmp_path / "a", tmp_path / "b", out=tmp_path / "diff.json")
    opscope.diff(tmp_path / "a", tmp_path / "b", out=tmp_path / "diff.html")
    live, saved = Seen(found), Seen(tmp_path / "diff.json")
    assert (saved.said, list(saved.cards)) == (live.said, list(live.cards))
    assert UP in [remark.name for remark in saved.section.remarks]
    assert (tmp_path / "diff.html").read_text().count("<figure") == len(saved.cards)
    assert "<table>" in found._repr_html_()
    assert "blocks.1" in found.to_pandas().to_csv()

    same = opscope.diff(tmp_path / "a", tmp_path / "a", out=tmp_path / "same")
    assert Seen(tmp_path / "same").said == Seen(same).said != live.said
    assert len(same.to_pandas().columns) == len(found.to_pandas().columns)


def test_the_first_formats_are_shown():
    early = Seen(TESTS / "store" / "samples" / "v1" / "diff.json")
    assert early.row(TREE, ".")["own"] == pytest.approx(0.03)
    assert Seen(SAMPLES / "values.json").series("Error by depth", "culprit").keys() == {"blocks.1"}
    first = Seen(SAMPLES / "rules.json").rows("The first layers to drift")[0]
    assert (first["layer"], first["step"]) == (UP, 2)
    layer = Seen(SAMPLES / "workload.json").row("Collectives", "blocks.1")
    assert (layer["reference bytes"], layer["candidate bytes"]) == (1024, 2048)
    assert "slower" in Seen(SAMPLES / "profile.json").said
    assert Seen(SAMPLES / "bench.json").said.startswith("same")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text[:900], "cut off or damaged"),
        (lambda text: text.replace('_version": 1', '_version": 2'), "version 2.*upgrade opscope"),
        (lambda text: text.replace('"error": 0.0', '"error": "x"'), "damaged"),
        (lambda text: text.replace('"round": 0', f'"round": {2**63}', 2), "number is too large"),
        (lambda text: text.replace('"rows"', '"lines"'), r"damaged at rows"),
        (lambda text: text.replace('"verdict"', '"kind": "new", "verdict"'), "upgrade opscope"),
    ],
)
def test_a_damaged_or_newer_diff_gets_one_message(tmp_path, change, said):
    (tmp_path / "diff.json").write_text(change((SAMPLES / "values.json").read_text()))
    with pytest.raises(opscope.InputError, match=f"diff.json: .*{said}"):
        Seen(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(sorted(SAMPLES.glob("*.json"))), st.data())
def test_no_changed_value_gives_a_traceback(tmp_path_factory, sample, data):
    holder = content = json.loads(sample.read_text())
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = data.draw(st.sampled_from(keys))
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(st.sampled_from([None, [], {}, "", "nan", "-inf", -1, 0, 1e308]))
    file = tmp_path_factory.getbasetemp() / "changed.json"
    file.write_text(json.dumps(content))
    try:
        answer = html_of(file)
    except opscope.InputError as error:
        answer = str(error)
    assert "</html>" in answer or file.name in answer


def test_predictions_are_sent_to_the_report(cli):
    prediction = TESTS / "comm" / "samples" / "prediction-v1"
    said = cli("diff", prediction, prediction, code=2).stderr
    assert "is a prediction, which diff does not compare; `opscope report " in said
