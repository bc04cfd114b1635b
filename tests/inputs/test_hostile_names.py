"""Names from models and files stay text in the terminal, in commands, in Markdown and in CSV."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from inputs.hostile_program import NAMES, hostile_model
from markdown_it import MarkdownIt
from tuning_models import fake_clock

import opscope
from opscope.report import progress

FILE = "-x\x1b[31m [red]'$(touch ran)\nINJECTED"
INPUTS = torch.ones(2, 32)


def check_inert(text):
    lines = text.split("\n")
    assert all(line.isprintable() and line[:8].upper() != "INJECTED" for line in lines), text


def check_no_formula(file):
    text = file.read_text("utf-8")
    text = text.replace("\t", ",") if file.suffix == ".txt" else text
    check_inert(text)
    for separator in ",;":
        cells = {cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row}
        for cell in cells:
            if cell.lstrip().startswith(tuple("=+-@")):
                float(cell)


@pytest.fixture
def run(cli, tmp_path):
    """Run a command, and with `follow` also the one that it suggests, as a shell reads it."""

    def checked(*words, code=0, follow=False):
        done = cli(*words, code=code)
        check_inert(done.stdout + done.stderr)
        if follow:
            line = done.stdout.rpartition("Next: opscope ")[2]
            command = ["bash", "-c", f'"$0" -m opscope {line}', sys.executable]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, line + done.stderr
            check_inert(done.stdout + done.stderr)
        assert not (tmp_path / "ran").exists()
        return done.stdout

    return checked


def test_dumps_and_their_diff(run, tmp_path):
    for folder, scale in (("good", 1), (FILE, 2)):
        with opscope.dump(model := hostile_model(scale), tmp_path / folder, task="all"):
            model(INPUTS)
    run("show", f"./{FILE}", follow=True)
    assert "INJECTED" in run("diff", "good", f"./{FILE}", "-o", "diff", code=1, follow=True)
    check_no_formula(tmp_path / "diff/table.csv")
    run("show", "good", "--only", f"{FILE}:", code=2)

    run("export", "good", "--format", "atb", "-o", f"./{FILE}-atb")
    [statistics] = tmp_path.glob("*-atb/**/statistic.csv")
    check_no_formula(statistics)
    paths = opscope.load_run(tmp_path / f"{FILE}-atb").table("ops")["path"].to_pylist()
    assert paths == NAMES


def test_a_profiles_markdown(run, tmp_path):
    with opscope.profile(model := hostile_model(1), tmp_path / FILE):
        model(INPUTS), model(INPUTS)
    run("export", f"./{FILE}", "--format", "markdown", "-o", "table.md", follow=True)
    check_inert(text := (tmp_path / "table.md").read_text("utf-8"))
    tokens = MarkdownIt().enable("table").parse(text)
    assert {child.type for token in tokens for child in token.children or ()} == {"text"}
    assert sum(token.content.endswith("aten.addmm") for token in tokens) == 2 * 2 * len(NAMES)


def test_a_recorded_workload(run, tmp_path):
    shutil.copy(Path(__file__).with_name("hostile_program.py"), tmp_path / f"{FILE}.py")
    assert "injected" in run("comm", "record", "--world_size", 2, "-o", "run", f"./{FILE}.py", 1)
    for format, file in (("aicb", "aicb.csv"), ("simai", "simai.txt")):
        run("export", "run", "--format", format, "-o", file)
        check_no_formula(tmp_path / file)
    events = opscope.load_run(tmp_path / "aicb.csv").table("events")
    assert events["op"].to_pylist().count("all_reduce") == 3 * 2 * len(NAMES)
    events = opscope.load_run(tmp_path / "simai.txt").table("events")
    assert events["op"].to_pylist() == ["all_reduce"] * len(NAMES)  # a step of the world's
    assert run("diff", "run", "aicb.csv", "-o", "diff").startswith("identical")
    check_no_formula(tmp_path / "diff/table.csv")


def test_a_clusters_name(run, tmp_path):
    (tmp_path / f"{FILE}.json").write_text(json.dumps({"base": "h100", "name": "".join(NAMES)}))
    job = "--num_layers", 2, "--world_size", 2, "--cluster", f"./{FILE}.json"
    assert "INJECTED" in run("comm", "plan", *job, follow=True)


def test_a_tuned_models_plan_reads_back(tmp_path, monkeypatch):
    fake_clock(monkeypatch)
    tuned = opscope.tune(hostile_model(1), [INPUTS] * 4)
    tuned.save(tmp_path / "tuned")
    check_inert(repr(tuned) + (tmp_path / "tuned/plan.yaml").read_text("utf-8"))
    loaded = opscope.load_model(tmp_path / "tuned", hostile_model(1))
    assert torch.equal(loaded(INPUTS), tuned.model(INPUTS))


def test_a_progress_bar(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_S", -1)
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "200"})
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with progress.progress_bar() as update:
        update(0.5, NAMES[1])
    assert r"\x1b[2J\x1b]0;title\x07[/bold]\u202e" in terminal.getvalue()
