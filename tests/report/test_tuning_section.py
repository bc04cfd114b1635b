"""The sections of a tuned model, an unfinished search and a benchmark."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from tuning_models import fake_clock, mlp, precisions, vectors

import opscope
from opscope.api.reports.sources import section_of_path
from opscope.tuning import job

SAMPLES = Path(__file__).parents[1] / "tuning" / "samples"
GOAL = 0.002


@pytest.fixture
def tune(monkeypatch):
    """Give a function that tunes over several trials. `spoil` may change the nth score."""
    fake_clock(monkeypatch)
    model, inputs = mlp(depth=8), vectors()
    expected = model(torch.cat(inputs)).detach()

    def run(spoil=lambda _, score: score, **options):
        calls = []

        def evaluate(candidate):
            calls.append(candidate)
            error = (candidate(torch.cat(inputs)).detach() - expected).norm() / expected.norm()
            return spoil(len(calls), -float(error))

        return opscope.tune(model, inputs, evaluate, GOAL, **options)

    return run


def series_of(path):
    chart = next(iter(section_of_path(path).cards))
    return chart, {series.label: series for series in chart.series}


def test_every_trial_the_goal_and_the_plan_are_shown(cli, browse, tune, tmp_path):
    tuned = tune()
    folder, trials = tuned.save(tmp_path / "tuned"), tuned.report["trials"]
    (chosen,) = (trial for trial in trials if trial["is_chosen"])
    assert len(trials) > 2
    assert chosen["ops"] == Counter(precisions(tuned).values())

    done = cli(
        "report", folder / "tuning.json", "-o", "page.html", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert " torch\n" not in done.stderr
    with browse(tmp_path / "page.html") as report:
        series = {each["label"]: each for each in report.data("Accuracy against speed")["series"]}
        assert series["goal"]["y"] == [GOAL, GOAL]
        assert series["chosen"]["x"] == [10]  # What the fake clock measures.
        assert series["chosen"]["y"] == [pytest.approx(tuned.report["loss"], 1e-4)]
        assert min(series["fails"]["y"]) > GOAL
        assert sum(len(each["tips"] or ()) for each in series.values()) == len(trials)
        plan = {row[0]: row[2].partition(",")[0] for row in report.rows("The chosen plan")}
        assert plan == precisions(tuned)
        calls = {row[0]: row[3] for row in report.rows("Ops before and after")}
        assert calls["aten.addmm"] == "8"

    assert tuned.to_pandas().set_index("path").precision.to_dict() == precisions(tuned)
    assert "Goal met" in tuned._repr_html_()
    assert tuned._repr_html_().count("<tr") == 1 + 8


def test_an_unfinished_search_shows_its_trials(tune, tmp_path):
    def spoil(call, score):
        if call == 4:
            raise KeyboardInterrupt
        return math.nan if call == 2 else score

    with pytest.raises(KeyboardInterrupt):
        tune(spoil, workspace=tmp_path)
    for path in (tmp_path, tmp_path / "search.json"):
        assert (
            "of 2 trials passed. Run the same tuning again" in section_of_path(path).remarks[0].text
        )
    chart, series = series_of(tmp_path)
    assert "chosen" not in series
    assert "1 of the trials gave no finite score" in chart.note


def test_no_trial_is_chosen_if_the_original_is_kept(tune, tmp_path, monkeypatch):
    for clock in ("wall_times_ns", "cpu_times_ns"):
        monkeypatch.setattr(job, clock, lambda *_: [1e8, 1e9])
    tuned = tune()
    assert set(precisions(tuned).values()) == {"fp32"}
    assert "chosen" not in series_of(tuned.save(tmp_path))[1]


def test_the_samples_of_version_1_are_shown(cli, browse, tmp_path):
    sources = (SAMPLES / name for name in ("bench.json", "tuned-v1", "search-v1"))
    cli("report", *sources, "-o", "page.html")
    with browse(tmp_path / "page.html") as report:
        assert [row[:5] for row in report.rows("Throughput and latency")] == [
            ["FP32", "2", "1", "6.078", "1x"],
            ["INT8", "2", "1", "85.64", "14.1x"],
        ]
        assert [row[0] for row in report.rows("The chosen plan")] == ["0", "2"]
        assert "unfinished" in report.page.locator("#section-3").text_content()


def test_a_damaged_report_is_named(cli, tmp_path):
    file = shutil.copytree(SAMPLES / "tuned-v1", tmp_path / "tuned") / "tuning.json"
    content = json.loads(file.read_text())
    content["report"]["ops"][1]["parameters"] = "many"
    file.write_text(json.dumps(content))
    said = cli("report", "tuned", code=2).stderr
    assert "tuning.json: it is damaged at report.ops.1.parameters" in said


def test_a_diff_of_benchmarks_is_shown_live_and_saved(tmp_path):
    content = json.loads((SAMPLES / "bench.json").read_text())
    for each in content["measurements"]:
        each["rows_per_s"] *= 1.5
    (faster := tmp_path / "faster.json").write_text(json.dumps(content))
    found = opscope.diff(SAMPLES / "bench.json", faster, out=tmp_path / "saved")
    assert "1.50x" in found._repr_html_()
    assert found.to_pandas().gain.tolist() == pytest.approx([0.5, 0.5])
    assert "in INT8, the candidate has 1.50x" in section_of_path(tmp_path / "saved").remarks[0].text
