"""`opscope report`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import recorded, scaled, twin
from models import TOKENS, toy
from ruled import logging, rules_file
from sections import Seen
from torch import nn

import opscope

TESTS = Path(__file__).parents[1]
DUMP, RULES = TESTS / "store" / "samples" / "v1", TESTS / "precision" / "samples" / "v1"
MARKUP = '</script><img src=x onerror="alert(1)">\x1b[31m$(x)'


def test_each_source_gets_a_section_and_torch_is_not_imported(cli, tmp_path):
    np.savez(tmp_path / "port.npz", head=np.ones(3))
    sources = [DUMP, DUMP / "until-nan", DUMP / "diff.json", RULES / "run", RULES / "harm"]
    done = cli("report", *sources, "port.npz", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    answer = json.loads(done.stdout)
    kinds = [section["kind"] for section in answer["sections"]]
    assert kinds == ["dump", "dump", "diff", "rules", "harm", "dump"]
    page = tmp_path / answer["file"]
    assert page.parent.parent == tmp_path / "opscope-runs"
    assert page.stat().st_size == answer["size_bytes"]
    assert page.read_text().count('<section id="section-') == len(kinds)


def test_nothing_is_replaced_without_force_nor_by_a_report_that_fails(cli, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("mine")
    assert "--force" in cli("report", DUMP, "-o", page, code=2).stderr
    failed = cli("report", DUMP, "gone", "-o", page, "--force", "--json", code=2)
    assert json.loads(failed.stdout)["error"].startswith("gone: ")
    assert page.read_text() == "mine"
    assert str(page) in cli("report", DUMP, "-o", page, "--force").stdout
    assert page.read_text().startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["diff.json", "-o", "diff.json", "--force"], "one of the sources"),
        (["diff.json", "-o", "empty"], "is a folder"),
        (["diff.json", "-o", "diff.json/page.html"], "cannot be written"),
        (["diff.json", "-o", "page"], "name it page.html"),
        (["empty"], "empty: not a run"),
        (["damaged"], "rank-0.parquet: damaged"),
    ],
)
def test_bad_input_gets_one_message_and_no_page(cli, tmp_path, words, said):
    (tmp_path / "empty").mkdir()
    shutil.copy(DUMP / "diff.json", tmp_path)
    shutil.copytree(DUMP, tmp_path / "damaged")
    (tmp_path / "damaged" / "tensors" / "rank-0.parquet").write_bytes(b"PAR1")
    (message,) = cli("report", *words, code=2).stderr.splitlines()
    assert said in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["damaged", "diff.json", "empty"]


def test_what_a_diff_printed_its_table_and_its_page_say_what_to_give(cli, tmp_path):
    (tmp_path / "printed.json").write_text(cli("diff", DUMP, DUMP, "--json").stdout)
    for name in ("table.csv", "page.html"):
        opscope.diff(DUMP, DUMP, out=tmp_path / name)
    for name, fix in {
        "printed.json": "-o diff.json",
        "table.csv": "-o diff.json",
        "page.html": "after -o",
    }.items():
        with pytest.raises(opscope.InputError, match=fix):
            Seen(tmp_path / name)


def test_two_runs_of_one_model_point_to_their_diff(cli, tmp_path):
    recorded(tmp_path / "other", nn.Sequential(nn.Tanh(), nn.Tanh()), torch.ones(2))
    for name in "ab":
        recorded(tmp_path / name, toy(), TOKENS)
    cli("report", "other", "a", "b", "-o", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<code>opscope diff ") == page.count("<code>opscope diff a b<") == 1


def test_names_of_modules_classes_and_folders_stay_text(cli, browse, tmp_path):
    model, x = nn.Sequential(), torch.ones(2, 4)
    model.add_module(MARKUP, type(MARKUP, (nn.Linear,), {})(4, 4))
    model.append(nn.Linear(4, 4))
    run = recorded(tmp_path / "<img src=x>\x1b[31m", model, x)
    found = opscope.compare(model, scaled(twin(model), MARKUP), x, out=tmp_path / "diff.json")
    with opscope.rules(model, rules_file(tmp_path, logging(stats=["max"])), tmp_path / "rules"):
        model(x)
    harms = opscope.inspect(model, inputs=x, out=tmp_path / "harm", recipe="fp8")
    for result in (found, harms, opscope.load_run(run), opscope.load_run(tmp_path / "rules")):
        assert "<img" not in result._repr_html_()

    done = cli("report", run, "diff.json", "rules", "harm", "-o", "page.html")
    assert "\x1b" not in done.stdout
    with browse(tmp_path / "page.html") as report:
        assert report.page.locator("main img").count() == 0
        assert "<img src=x onerror" in report.rows("Model tree")[1][1]
        report.click_mark("Values by depth")
        name = report.selected()
    assert name in cli("show", run, "--only", name).stdout
