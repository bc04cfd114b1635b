"""The report's sections of workloads, predictions and plans."""

import csv
import json
import random
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from launches import OPSCOPE, output_of, start
from workload_files import rows_of, sent, stored

import opscope
from opscope.api.reports.sources import section_of_path
from opscope.comm.viewing.overlap import foremost, split_of
from opscope.comm.viewing.tracks import Track
from opscope.errors import InputError
from opscope.store.events import Event

SAMPLES = Path(__file__).parents[1] / "comm" / "samples"
SIX_VIEWS = (
    "Share of calls",
    "Size and count by collective",
    "Size and count by group",
    "CDF of message sizes",
    "Timeline of compute and communication",
    "Overall split",
)
TINY = ["--num_layers", 4, "--hidden_size", 64, "--seq_length", 32, "--vocab_size", 512]
PIPELINE = [*TINY, "--world_size", 8, "--tp", 2, "--pp", 2, "--global_batch", 8]


class Cards:
    def __init__(self, path):
        self.section = section_of_path(Path(path))
        self.all = list(self.section.cards)

    def __getitem__(self, title):
        return next(card for card in self.all if card.title.startswith(title))

    def __contains__(self, title):
        return any(card.title.startswith(title) for card in self.all)

    def points(self, title):
        series = self[title].series
        return {(s.label, x): y for s in series for x, y in zip(s.x, s.y, strict=True)}

    def slices(self, title):
        pie = self[title]
        return {label.split(" (")[0]: n for label, n in zip(pie.labels, pie.values, strict=True)}


def steps_of_csv(file):
    """Read AICB's CSV with no help from opscope. Return each step's rows, and its last row."""
    lines = [line for line in file.read_text().splitlines() if not line.startswith("[")]
    steps, rows = [], []
    for row in csv.DictReader(lines):
        if row["comm_type"] == "CommType.epoch_end":
            steps.append((rows, row))
            rows = []
        else:
            row["op"] = row["comm_type"].removeprefix("CommType.")
            row["group"] = row["comm_group"].removeprefix("CommGroup.").removesuffix("_group")
            rows.append(row | {"size": max(1, float(row["msg_size"]))})
    return steps


def test_every_file_of_aicb_has_all_six_views(shared_data):
    others = {"Example.txt", "Workload_spec_v1.1.csv"}
    files = [file for file in (shared_data / "aicb").iterdir() if file.name not in others]
    assert len(files) >= 9
    for file in files:
        cards, is_real = Cards(file), file.name == "A100_example.csv"
        assert all(view in cards for view in SIX_VIEWS), file
        assert ("Bus bandwidth by group" in cards) == is_real
        assert cards["Timeline"].title.endswith("(measured)" if is_real else "(predicted on h100)")


@pytest.mark.parametrize(
    ("name", "step"), [("A100_example.csv", -2), ("L7B-D1-C02_Llama7B_zero3_mbs1.csv", -1)]
)
def test_the_counts_are_those_of_the_csv(shared_data, name, step):
    file = shared_data / "aicb" / name
    steps, cards = steps_of_csv(file), Cards(file)
    rows = steps[step][0]
    assert cards.slices("Share of calls") == Counter(row["op"] for row in rows)
    for word, key in (("collective", "op"), ("group", "group")):
        counts = Counter((row[key], row["size"]) for row in rows)
        assert cards.points(f"Size and count by {word}") == counts
    for (op, size), share in cards.points("CDF").items():
        assert share == np.mean([row["size"] <= size for row in rows if row["op"] == op])
    in_all = [row.cells[-2] for row in cards["Collectives"].rows if row.depth == 0]
    assert sum(in_all) == sum(len(own) for own, _ in steps)


def test_a_real_run_has_the_times_of_its_csv(shared_data):
    file = shared_data / "aicb" / "A100_example.csv"
    (rows, end), cards = steps_of_csv(file)[-2], Cards(file)
    split = cards.slices("Overall split")
    assert sum(split.values()) == pytest.approx(float(end["_elapsed_time"]) * 1e6)
    for group in ("dp", "tp", "ep"):
        taken_ms = sum(float(row["_elapsed_time"]) for row in rows if row["group"] == group)
        assert split[f"exposed {group} communication"] == pytest.approx(taken_ms * 1e6)
    (row,) = (row for row in rows if (row["op"], row["group"]) == ("reduce_scatter", "dp"))
    busbw = row["size"] / (float(row["_elapsed_time"]) / 1e3) * 3 / 4
    assert cards.points("Bus bandwidth by group")["dp", row["size"]] == pytest.approx(busbw)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_is_what_a_look_at_every_instant_gives(seed):
    rng = random.Random(seed)
    events = [Event("compute"), Event("all_reduce", group="dp")]
    spans = [
        (at := rng.randrange(100), at + rng.randrange(20), rng.randrange(2)) for _ in range(12)
    ]
    track = Track(*np.array(spans).T, events, (10, 90))
    running = [{which for a, b, which in spans if a <= at < b} for at in range(10, 90)]
    split = split_of(track)
    found = split.compute_ns, split.overlapped_ns, split.exposed_ns.get("dp", 0), split.idle_ns
    assert list(found) == [running.count(state) for state in ({0}, {0, 1}, {1}, set())]
    stretches = zip(*foremost(track, track.step), strict=True)
    drawn = [spans[span][2] if span >= 0 else None for a, b, span in stretches for _ in range(a, b)]
    assert drawn == [min(state, default=None) for state in running]


def test_a_generated_workload_is_drawn_by_layer_and_as_predict_has_it(cli, out, browse):
    flags = [*PIPELINE, "--cluster", "a100-80g"]
    done = cli("comm", "generate", *flags, "--enable_visual", "-o", out)
    assert done.stdout.endswith(f"Next: open {(out / 'report.html').as_uri()} in a browser\n")
    cards, events = Cards(out), rows_of(out)
    layers = {row.name: row.cells[3] for row in cards["What each layer"].rows}
    in_layer = [row for row in events if row["path"].startswith("decoder.layers.1")]
    assert layers["decoder.layers.1"] == sum(row["bytes"] or 0 for row in in_layer) > 0
    timeline = cards["Timeline"]
    assert timeline.title.endswith("(predicted on a100-80g)")
    assert len(timeline.spans.start_ns) == len(events)
    predicted = cli(*shlex.split(cards.section.remarks[1].command)[1:], "--json")
    step_ns = json.loads(predicted.stdout)["step_s"] * 1e9
    assert sum(cards.slices("Overall split").values()) == pytest.approx(step_ns, rel=1e-3)

    with browse(out / "report.html") as report:
        report.row("What each layer", "decoder.layers.1").click()
        assert report.selected() == "decoder.layers.1"
        assert report.lit("Bytes by layer") == 1
        assert report.lit("Timeline") == len({row["path"] for row in in_layer})


def test_a_replaced_run_takes_its_page_with_it_but_not_the_users(cli, out):
    generate, page = ["comm", "generate", *PIPELINE, "-o", out, "--force"], out / "report.html"
    cli(*generate, "--enable_visual")
    cli(*generate)
    assert not page.exists()
    page.write_text("mine")
    cli(*generate)
    assert page.read_text() == "mine"


def test_a_rank_that_was_stopped_as_it_wrote_its_table_is_read_from_its_journal(
    tmp_path, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    whole, cut = (shutil.copytree(SAMPLES / "hung-v1", tmp_path / name) for name in "ab")
    with monkeypatch.context() as patch:
        patch.setattr("opscope.store.workloads.event_batch", stop)
        with pytest.raises(KeyboardInterrupt):
            opscope.load_run(cut)
    assert rows_of(cut) == rows_of(whole) != []


def test_a_replay_has_the_bandwidths_that_it_printed(tmp_path, out):
    flags = [*TINY, "--frame", "FSDP", "--compute_time", 10, "--enable_visual", "--json"]
    replay = start([*OPSCOPE, "comm", "replay", "--nproc", 2, *flags, "-o", out], tmp_path)
    answer = json.loads(output_of(replay))
    assert "Bus bandwidth by collective" in Path(answer["report"]).read_text()
    cards = Cards(out)
    printed = {(row["op"], row["bytes"]): row["busbw"] * 1e9 for row in answer["rows"]}
    assert cards.points("Bus bandwidth by collective") == pytest.approx(printed)
    assert {"rank 0: dp", "rank 1: compute"} <= set(cards["Timeline"].lanes)


def test_a_hang_comes_first_with_its_layer(tmp_path):
    cards = Cards(shutil.copytree(SAMPLES / "hung-v1", tmp_path / "hung"))
    first = cards.section.remarks[0]
    assert (first.text, first.name) == ("The job stopped: rank 1 is missing.", "blocks.1.down")
    assert [row.cells[1:3] for row in cards.all[0].rows] == [
        ["rank 0", "all_reduce"],
        ["rank 1", "missing"],
    ]
    timeline = cards["Timeline"]
    last = timeline.spans.end_ns.argmax()
    assert timeline.kinds[timeline.spans.kind[last]] == ("never finished", "bad")
    assert timeline.lanes[timeline.spans.lane[last]] == "rank 0: tp"


def test_a_prediction_has_the_schedule_of_one_forward_one_backward(cli, out):
    answer = json.loads(cli("comm", "predict", *PIPELINE, "-o", out, "--json").stdout)
    cards = Cards(out)
    schedule, spans = cards["Pipeline schedule"], cards["Pipeline schedule"].spans
    kinds = np.array([kind for kind, _ in schedule.kinds])[spans.kind]
    texts = np.array([text for text, _ in schedule.labels])[spans.label]

    def passes(stage):
        own = zip(kinds[spans.lane == stage], texts[spans.lane == stage], strict=True)
        return " ".join(kind[0] + text for kind, text in own if text.isdecimal())

    assert passes(0) == "f0 f1 b0 f2 b1 f3 b2 b3"
    assert passes(1) == "f0 b0 f1 b1 f2 b2 f3 b3"
    is_bubble = (kinds == "bubble") & (spans.lane == answer["rank"] // 4)
    bubble_ns = (spans.end_ns - spans.start_ns)[is_bubble].sum()
    assert bubble_ns == pytest.approx(answer["bubble_s"] * 1e9, rel=1e-3)
    assert cards["Memory"].series[0].x[-1] == answer["memory_bytes"]


def test_a_sharded_micro_batch_is_drawn_as_two_passes(cli, out):
    flags = ["--frame", "FSDP", "--world_size", 2, "--compute_time", 1000]
    cli("comm", "predict", *TINY, *flags, "-o", out)
    passes = [row for row in rows_of(out) if row["micro_batch"] is not None]
    assert [(row["phase"][0], row["micro_batch"], row["after"]) for row in passes] == [
        ("f", 0, []),
        ("b", 0, [0]),
        ("f", 1, [1]),
        ("b", 1, [2]),
    ]
    cli("comm", "generate", *TINY, *flags, "-o", "generated")
    kernels = [row for row in rows_of(out.parent / "generated") if row["op"] == "compute"]
    forward = sum((row["phase"], row["micro_batch"]) == ("forward", 0) for row in kernels)
    assert passes[0]["duration_ns"] == pytest.approx(forward * 1e6, rel=0.01)


def test_a_plan_of_which_nothing_fits_says_by_how_much(cli, out):
    cli("comm", "plan", "-m", 175, "--world_size", 1, "--global_batch", 1, "-o", out, code=1)
    cards = Cards(out)
    assert "does NOT fit" in cards.section.remarks[0].text
    assert cards["Memory"].series[0].x[-1] > 80e9


def test_stored_samples_open_in_a_browser_and_need_no_torch(tmp_path, browse):
    runs = [SAMPLES / f"{name}-v1" for name in ("generated", "prediction", "plan")]
    program = "import sys; sys.modules['torch'] = None; import opscope.cli.main as m; m.main()"
    command = [sys.executable, "-c", program, "report", *runs, "-o", tmp_path / "page.html"]
    subprocess.run(command, check=True, capture_output=True)
    with browse(tmp_path / "page.html", "dark") as report:
        assert [row[:3] for row in report.rows("Layouts")] == [["1", "1", "2"], ["2", "2", "1"]]
        assert report.data("Time against memory")["series"][0]["x"] == [11329120]
        assert report.data("Pipeline schedule")["lanes"] == ["stage 0 (rank 0)", "stage 1 (rank 1)"]


def test_runs_display_in_a_notebook_and_as_frames():
    workload, prediction, plan = (
        opscope.load_run(SAMPLES / f"{name}-v1") for name in ("generated", "prediction", "plan")
    )
    assert "share of bytes" in workload._repr_html_()
    assert "pipeline bubble" in prediction._repr_html_()
    assert "Fastest on h100" in plan._repr_html_()
    assert len(workload.to_pandas()) == len(rows_of(workload.folder))
    assert prediction.to_pandas()["end_ns"].max() == 420206
    assert list(plan.to_pandas()["memory_bytes"]) == [11329120, 5702432]


def test_a_damaged_answer_is_one_clear_error(tmp_path):
    run = shutil.copytree(SAMPLES / "plan-v1", tmp_path / "plan")
    manifest = json.loads((run / "manifest.json").read_text())
    del manifest["plan"]["layouts"][1]["step_s"]
    (run / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="its plan cannot be read"):
        section_of_path(run)


def test_many_sizes_are_aggregated_and_no_byte_is_lost(out):
    sizes = range(1000, 31000, 10)
    cards = Cards(stored(out, [sent("all_to_all", "ep", size) for size in sizes]))
    chart = cards["Size and count by collective"]
    assert len(chart.series[0].x) < 50
    assert "Aggregated" in chart.note
    assert sum(chart.series[0].y) == len(sizes)
    assert cards.slices("Share of bytes") == {"all_to_all": sum(sizes)}


@pytest.mark.parametrize(
    ("ranks", "said"),
    [
        ([], "holds no events"),
        ([[]], "holds no events"),
        ([[Event("compute", duration_ns=5)]], "sends nothing"),
        ([[sent("barrier", "world", None, step=-1)]], "1 call in the whole run"),
        ([[sent("send", "pp", 8, start_ns=3, state="entered")], []], "1 call in a step"),
    ],
)
def test_a_run_with_next_to_nothing_says_so(out, ranks, said):
    assert said in Cards(stored(out, *ranks)).section.remarks[0].text
