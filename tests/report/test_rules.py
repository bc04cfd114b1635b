"""The sections for a run under rules, and for the harm of a recipe."""

from pathlib import Path

import numpy as np
import pytest
import torch
from models import TOKENS, toy
from ruled import fp8, logging, rules_file, section
from sections import Seen
from torch import nn

import opscope

SAMPLES = Path(__file__).parents[1] / "precision" / "samples" / "v1"
TABLE = "Statistics by layer"


def trained(model, file, out, batches, **options):
    with opscope.rules(model, file, out, **options):
        for batch in batches:
            model(batch).sum().backward()
            opscope.step()
    return Seen(out)


def test_the_heat_map_has_each_steps_underflow(cli, browse, out, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    batches = [torch.randn(32, 32) for _ in range(3)]
    batches[1][0, 0] = 1e6
    underflows = section(LogFp8TensorStats={"stats": ["underflows%"], "tensors": ["activation"]})
    file = rules_file(tmp_path, underflows, logging(stats=["min"], tensors=["activation"]))
    seen = trained(model, file, out, batches, recipe="fp8")

    heat = seen.cards["Underflow of the activation"]
    assert (heat.rows, heat.columns) == (["0", "1"], [0, 1, 2])
    lost = [(fp8(batch) == 0).float().mean().item() for batch in batches]
    assert heat.values[0] == pytest.approx(lost)
    assert seen.row(TABLE, "0")["max"] == pytest.approx(100 * lost[1])
    least = seen.series("min of the activation, by step", "0")
    assert least == dict(enumerate(batch.min().item() for batch in batches))
    assert "underflows%" in cli(*seen.commands()[0]).stdout

    run = opscope.load_run(out)
    assert ("underflows%" in run._repr_html_(), len(run.to_pandas())) == (True, 12)
    cli("report", out, "-o", "page.html")
    with browse(tmp_path / "page.html") as report:
        report.row(TABLE, "1").first.click()
        assert report.lit("Underflow of the activation") == report.lit("min of the") == 1


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_the_advice_on_logging_underflow_works(out, tmp_path, recipe):
    advice = trained(toy(), None, out, [TOKENS], recipe=recipe or "none").section.remarks[-1]
    assert advice.text.startswith("No underflow was logged")
    (tmp_path / "rules.yaml").write_text(advice.command)
    seen = trained(toy(), tmp_path / "rules.yaml", out, [TOKENS], recipe=recipe, force=True)
    assert sum(title.startswith("Underflow of") for title in seen.cards) == 3
    assert "No underflow" not in seen.said


def test_a_long_run_keeps_its_spike_and_marks_its_first_nan(out, tmp_path):
    batches = torch.ones(400, 1, 2)
    batches[123], batches[390] = -50, torch.nan
    file = rules_file(tmp_path, logging(stats=["mean"], tensors=["activation"]))
    seen = trained(nn.Sequential(nn.Linear(2, 2)), file, out, batches)
    title = "mean of the activation, by step"
    means = seen.series(title, "0")
    assert (len(means) < 200, np.unique([*means.values()]).tolist()) == (True, [-50, 1])
    assert "Aggregated" in seen.cards[title].note
    assert list(seen.series(title, "first NaN or Inf")) == [390]
    assert seen.row(TABLE, "0")["not finite from"] == 390


def test_the_gemm_that_suffers_leads_every_view(out):
    model = toy(width=32)
    with torch.no_grad():
        model.blocks[1].norm.weight[0], model.blocks[1].up.weight[:, 0] = 1e7, 0
    found = opscope.inspect(model, inputs=TOKENS, out=out, recipe="fp8")
    seen = Seen(out)
    worst = seen.rows("Harm by layer")[0]
    assert (worst["layer"], "fprop" in worst["kept"]) == ("blocks.1.up", True)
    bars = seen.series("The GEMMs that suffer most", "kept in high precision")
    assert bars[max(bars)].startswith("blocks.1.up ")
    assert list(seen.series("Harm by depth", "fprop"))[-2:] == ["blocks.1.down", "head"]
    assert "blocks.1.up" in found._repr_html_()
    assert found.to_pandas().equals(opscope.load_run(out).to_pandas())


@pytest.mark.parametrize(("name", "table"), [("run", TABLE), ("harm", "Harm by layer")])
def test_the_first_formats_are_shown(name, table):
    paths = opscope.load_run(SAMPLES / name).to_pandas()["path"]
    assert {row["name"] for row in Seen(SAMPLES / name).rows(table)} == {p or "." for p in paths}
