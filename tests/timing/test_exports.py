"""The Markdown table, read by a Markdown parser, and the trace for Perfetto."""

import gzip
import json
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from profiles import Builder, Op, even, model_ops

from opscope.api.profiles.exports import export_perfetto
from opscope.store.run import RunFolder
from opscope.timing.choice import Wanted
from opscope.timing.reader import Reader

DUMP = Path(__file__).parents[1] / "store" / "samples" / "v1"
HEADER = (
    "| node idx | op name | proc (nsec) | sync (nsec) | total (nsec) "
    "| op dims | op types | tensor name |"
)
ODD_NAME = '_a_|*b* <i>"c"</i> [d](e) `f` \\ &amp; ~~g~~'


def cells(markdown):
    """Return the rows of all the tables, as a reader would see them."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level > 1:
            assert all(child.type == "text" for child in token.children)
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def check_nesting(events):
    """Return each slice with those that hold it, as a viewer would stack them."""
    tracks, stacks = defaultdict(list), []
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    for slices in tracks.values():
        stack = []
        for event in sorted(slices, key=lambda found: found["ts"]):
            stack = [outer for outer in stack if outer["ts"] + outer["dur"] > event["ts"]]
            assert event["ts"] >= 0
            assert all(event["ts"] + event["dur"] <= o["ts"] + o["dur"] for o in stack)
            stack = [*stack, event]
            stacks.append(stack)
    return stacks


@pytest.fixture
def run(out):
    return Builder(out).round(model_ops(9), warm_up=True).round(model_ops()).close()


def test_the_table_sums_over_threads(cli, run):
    text = cli("show", run, "--by", "node").stdout
    assert HEADER in text
    _, embed, mm, *rest = cells(text)
    assert embed[:5] == ["0000", "aten.embedding", "10000", "0", "10000"]
    # 10 us before the region, then 100 and 50 us in it; the worker then waits for 40.
    assert mm == [
        *("0001", "aten.mm", "160000", "40000", "200000"),
        *("4:8 x 8:16 -> 4:16", "float32 x float32 -> float32", "blocks.0.mlp/aten.mm"),
    ]
    assert len(rest) == 3


def test_the_table_has_its_prefix_on_stderr_only(cli, run, tmp_path):
    lines = cli("export", run, "--format", "markdown", "-o", "stderr").stderr.splitlines()
    assert lines[0] == f"ggml-profile:{HEADER}"
    cli("export", run, "--format", "markdown", "-o", "table.md")
    written = (tmp_path / "table.md").read_text()
    assert lines == [f"ggml-profile:{line}" for line in written.splitlines() if line[:1] == "|"]
    assert len(cells(written)) == 2 * (1 + 5)


def test_names_stay_text(cli, out, tmp_path):
    ops = [
        Op("blocks.0", "RMS_NORM", regions=even(20), columns={"name": ODD_NAME}),
        Op("blocks.0", "MUL", columns={"name": "line\nbreak", "state": "fused"}),
    ]
    Builder(out, "llama.cpp").round(ops).close()
    _, norm, mul = cells(cli("show", out, "--by", "node").stdout)
    assert (norm[2], norm[-1]) == ("20000", ODD_NAME)
    assert (mul[1], mul[4], mul[-1]) == ("MUL (fused)", "0", "line\\nbreak")

    cli("export", out, "--format", "perfetto", "-o", "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert ODD_NAME in [event["args"].get("name") for event in events]


def test_the_trace_has_a_track_a_thread_with_the_wait_on_the_right_one(cli, run, tmp_path):
    cli("export", run, "--format", "perfetto", "-o", "trace.json", "--only", "@round=1")
    events = json.loads((tmp_path / "trace.json").read_text(), parse_float=Decimal)["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert sorted(tracks.values()) == ["thread 0", "thread 1"]
    drawn = {
        (tracks[stack[0]["tid"]], *(event["name"] for event in stack)): stack[-1]["dur"]
        for stack in check_nesting(events)
    }
    assert drawn["thread 0", "round 1: forward", "blocks.1", "aten.mm", "work"] == 100
    assert drawn["thread 0", "round 1: forward", "blocks.1", "aten.mul"] == 20
    assert {k[1:]: time for k, time in drawn.items() if k[0] == "thread 1"} == {
        ("aten.mm",): 100,
        ("aten.mm", "wake-up"): 10,
        ("aten.mm", "work"): 50,
        ("aten.mm", "barrier wait"): 40,
    }


def test_a_pass_that_another_interrupts_is_drawn_in_pieces(out):
    builder = Builder(out)
    for phase in ("forward", "backward", "forward"):
        builder.round([Op("embed", "aten.add", serial=5, phase=phase)], number=0)
    export_perfetto(Reader(RunFolder(builder.close()), Wanted()), out / "trace.json")
    events = json.loads((out / "trace.json").read_text(), parse_float=Decimal)["traceEvents"]
    assert [len(stack) for stack in check_nesting(events)] == [1, 2, 3] * 3


def test_nothing_is_overwritten_or_half_written(cli, run, tmp_path):
    file = tmp_path / "trace.json"
    file.write_text("mine")
    export = ("export", run, "--format", "perfetto", "-o", file)
    assert "--force" in cli(*export, code=2).stderr
    assert "matches no op" in cli(*export, "--force", "--only", "nothing", code=2).stderr
    assert (file.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)


def test_a_format_for_the_other_kind_of_run_is_refused(cli, run):
    assert "not a profile" in cli("export", DUMP, "--format", "perfetto", code=2).stderr
    assert "a profile has no values" in cli("export", run, "--format", "atb", code=2).stderr
