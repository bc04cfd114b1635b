"""The real `msprobe compare -m atb` reads our trees, and finds in them what torch does."""

import math
import os
import shutil
import subprocess
import zipfile
from xml.etree import ElementTree

import pytest
import torch
from formats.atb_trees import TOKENS, Net, csv_rows, round_folder

import opscope

MSPROBE = os.environ.get("OPSCOPE_MSPROBE") or shutil.which("msprobe")
pytestmark = pytest.mark.skipif(
    not MSPROBE, reason="msprobe is neither on PATH nor named by OPSCOPE_MSPROBE"
)
MASK = torch.tensor([0, -math.inf])


def sheet_rows(file):
    with zipfile.ZipFile(file) as book:
        shared = "xl/sharedStrings.xml"
        strings = ElementTree.fromstring(book.read(shared)) if shared in book.namelist() else []
        sheet = ElementTree.fromstring(book.read("xl/worksheets/sheet1.xml"))

    def text(cell):
        content = "".join(cell.itertext())
        return "".join(strings[int(content)].itertext()) if cell.get("t") == "s" else content

    header, *rows = ([text(cell) for cell in row] for row in sheet.iterfind(".//{*}row"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def compare(tmp_path, task):
    """Return msprobe's rows by name, and the logits, for a model and one with a changed weight."""
    folders, logits = [], []
    for name, scale in (("golden", 1), ("target", 1.05)):
        model, out = Net(), tmp_path / name
        with torch.no_grad():
            model.blocks[1].fc.weight.mul_(scale)
            with opscope.dump(model, out, task=task, depth="kernel", format="atb"):
                model(TOKENS, MASK)
                result = model(TOKENS, MASK)  # Its weights are hard links.
        logits.append(result.double().flatten())
        folders.append(round_folder(out, 1))

    golden, target = folders
    command = [MSPROBE, "compare", "-m", "atb", "-gp", golden, "-tp", target, "-o", tmp_path / "o"]
    subprocess.run(command, check=True, timeout=300)
    (file,) = (tmp_path / "o").glob("*.xlsx")
    rows = sheet_rows(file)
    assert len(rows) == len(csv_rows(target))
    return {row["Target Data Name"]: row for row in rows}, *logits


def test_tensor_mode(tmp_path):
    rows, golden, target = compare(tmp_path, "tensor")

    head = rows["3_Linear/output.0"]
    assert head["Target Data Shape"] == "1x3x8"
    for column, expected in {
        "Cosine": torch.cosine_similarity(golden, target, dim=0),
        "Euc Distance": (golden - target).norm(),
        "Max Absolute Err": (golden - target).abs().max(),
        "Golden Max": golden.max(),
        "Target Norm": target.norm(),
    }.items():
        assert float(head[column]) == pytest.approx(expected.item(), rel=1e-5)
    differing = [name for name, row in rows.items() if float(row["Max Absolute Err"])]
    assert differing[0] == "2_Block/1_Linear/1_TKernel/input.0"
    assert float(rows["2_Block/1_Linear/input.1"]["Max Relative Err"]) == pytest.approx(0.05, 1e-4)


def test_statistics_mode(tmp_path):
    rows, golden, target = compare(tmp_path, "statistics")

    head = rows["3_Linear/output.0"]
    for name, reduce in {
        "Max": torch.max,
        "Min": torch.min,
        "Mean": torch.mean,
        "Norm": torch.norm,
    }.items():
        assert float(head[f"Golden {name}"]) == pytest.approx(reduce(golden).item(), rel=1e-12)
        difference = (reduce(target) - reduce(golden)).item()
        assert float(head[f"{name} Diff"]) == pytest.approx(difference, rel=1e-9)
    assert rows["1_Block/input.1"]["Target Min"] == "-inf"
