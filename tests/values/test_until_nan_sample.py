"""An --until-nan run in the first version of the format stays readable."""

from pathlib import Path

import opscope

SAMPLE = Path(__file__).parents[1] / "store" / "samples" / "v1" / "until-nan"


def test_the_stored_sample_opens(cli):
    # A module that returns x.exp(), on [1], [10] and [100].
    lines = cli("show", SAMPLE).stdout.splitlines()
    assert lines[0] == "+Inf was first made by 0/aten.exp@round=2"
    assert lines[2] == "  at train.py:5"
    run = opscope.load_run(SAMPLE)
    assert run.tensor("0", "input", kernel="aten.exp", round=2).tolist() == [100]
    assert run.table("peaks")["round"].unique().to_pylist() == [0, 1, 2]
