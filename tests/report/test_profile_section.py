"""A profile's section of the page, from runs in which every time is known."""

import json
import shlex
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from gguf_models import llama_program, tiny_llama, write_gguf
from profiles import US, Builder, Op, even, model_ops
from tuning_models import llama, tokens

import opscope
from opscope.api.reports.sources import section_of_path
from opscope.report.sections import profile_threads
from opscope.store.schema import SCHEMAS


def cards_of(run):
    return {card.title: card for card in section_of_path(run).cards}


def stretches(timeline, lane):
    """Return the lane's start, end, kind and label in order, with times in microseconds."""
    rows = zip(*(column.tolist() for column in vars(timeline.spans).values()), strict=True)
    return sorted(
        (start / US, end / US, timeline.kinds[kind][0], timeline.labels[label][0])
        for start, end, number, kind, label in rows
        if timeline.lanes[number] == lane
    )


def assert_no_overlap(timeline):
    for lane in timeline.lanes:
        bounds = np.array([stretch[:2] for stretch in stretches(timeline, lane)])
        assert (np.diff(bounds.ravel()) >= 0).all(), lane


@pytest.fixture
def run(out):
    builder = Builder(out)
    for scale in (3, 1, 2):
        builder.round(model_ops(scale))
    return builder.close(peaks=(1e11, 1e10))


def test_the_views_of_a_sweep_are_linked(cli, browse, run, tmp_path):
    alone = [Op(op.path, op.kernel, 400 if op.regions else 2 * op.serial) for op in model_ops()]
    Builder(run / "sweep" / "threads-1", threads=1).round(alone).close()
    cli("report", run, "-o", "page.html")
    with browse(tmp_path / "page.html") as report:
        assert [row[:2] for row in report.rows("Time by layer")] == [
            ["embed", "20 µs"],
            ["blocks.0", "260 µs"],
            ["blocks.1", "260 µs"],
        ]
        # 900 us against 540 us in ops, and 5 us between them.
        assert report.data("Thread scaling")["series"][0]["y"] == [
            1,
            pytest.approx(905 / 545, 1e-4),
        ]
        points, roof = report.data("Roofline")["series"]
        assert (points["x"], points["y"]) == ([5, 5], [1_100_000 / 220e-6] * 2)
        assert (roof["x"][1], roof["y"][1]) == (10, 1e11)

        report.page.fill("#search", "1.mlp/aten.mm")
        report.page.press("#search", "Enter")
        assert report.selected() == "blocks.1.mlp/aten.mm"
        assert [row[0] for row in report.rows("Time by layer")] == ["blocks.1", "mlp", "aten.mm"]
        for title in ("Icicle", "Timeline", "Roofline", "Time lost"):
            assert report.lit(title) == 1, title
        report.page.fill("#search", "")
        report.page.wait_for_selector("#selected", state="hidden")
        report.click_mark("Icicle", 2)
        assert report.selected() == "blocks.0"
        commands = report.page.locator(".command code").all_text_contents()
    assert len(commands) == 3
    for command in commands:
        cli(*shlex.split(command)[1:])


def test_each_thread_has_a_lane_with_its_waits(out):
    op = Op("blocks.0.mlp", "aten.mm", 10, (((0, 96, 4), (10, 50, 0)), ((0, 5, 0),)))
    timeline = cards_of(Builder(out).round([op]).close())["Timeline"]
    assert timeline.lanes == ["rounds", "layers", "thread 0", "thread 1"]
    assert stretches(timeline, "layers") == [(3, 118, "round or layer", "blocks.0")]
    assert [stretch[:3] for stretch in stretches(timeline, "thread 0")] == [
        (3, 13, "serial"),
        (13, 109, "work"),
        (109, 113, "barrier"),
        (113, 118, "serial"),  # A region of one thread.
    ]
    assert stretches(timeline, "thread 1") == [
        (13, 23, "wake-up", "blocks.0.mlp/aten.mm"),
        (23, 73, "work", "blocks.0.mlp/aten.mm"),
        (73, 113, "barrier", "blocks.0.mlp/aten.mm"),
    ]


def test_the_timeline_opens_on_the_median_round_and_says_what_it_leaves_out(run, monkeypatch):
    timeline = cards_of(run)["Timeline"]
    start, end, _, title = stretches(timeline, "rounds")[2]
    assert (title, timeline.window_ns) == ("round 2: forward", (start * US, end * US))

    Builder(run).round(model_ops()).close()
    assert cards_of(run)["Timeline"].lanes[-1] == "rank 1: thread 1"
    monkeypatch.setattr(profile_threads, "_MOST_LANES", 4)
    monkeypatch.setattr(profile_threads, "_MOST_SHARES", 20)
    timeline = cards_of(run)["Timeline"]
    assert len(stretches(timeline, "rounds")) == 2
    assert "Only 1 of 2 ranks are here. Rounds after 1 are left out" in timeline.note


def test_an_empty_a_killed_and_a_devices_run_are_shown(tmp_path):
    empty = section_of_path(Builder(tmp_path / "empty").close())
    assert (empty.remarks[0].text, list(empty.cards)) == ("No op was recorded.", [])

    on_gpu = {"backend": "cuda:0", "flops": 100, "moved_bytes": 10}
    Builder(tmp_path / "killed").round([Op("head", "aten.mm", 5, columns=on_gpu)])
    section = section_of_path(tmp_path / "killed")
    assert "did not finish" in section.remarks[-1].text
    assert "--threads 1,2,4" in section.notices[-1]
    cards = {card.title: card for card in section.cards}
    assert stretches(cards["Timeline"], "cuda:0") == [(3, 8, "work", "head/aten.mm")]
    assert "no roof" in cards["Roofline: forward"].note


def test_a_real_training_step_adds_up(out):
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with opscope.profile(model, out):
        model(**tokens(1)[0]).logits.sum().backward()
        optimizer.step()
    cards, spans = cards_of(out), opscope.load_run(out).table("spans").to_pylist()
    assert_no_overlap(cards["Timeline"])
    for phase in ("forward", "backward"):
        expected = Counter()
        for span in spans:
            if (span["phase"], span["state"]) == (phase, "ran"):
                expected[span["layer"] or "."] += (
                    span["end_ns"] - span["start_ns"] - span["overhead_ns"]
                )
        rows = cards[f"Time by layer: {phase}"].rows
        assert {row.name: row.cells[1] for row in rows if not row.depth} == expected
        kernel = next(row for row in rows if row.name == "model.layers.1.mlp.up_proj/aten.mm")
        assert kernel.depth == 3
    assert "model.layers.1" in opscope.load_run(out)._repr_html_()


def test_llama_cpp_has_prefill_and_decode(cli, out, tmp_path):
    program = llama_program("llama-bench")
    model = write_gguf(tiny_llama(tmp_path / "model"), tmp_path / "tiny.gguf")
    cli("profile", "-o", out, "--", program, "-m", model, "-p", 4, "-n", 2, "-r", 1, "-t", 2)
    cards = cards_of(out)
    assert "thread 1" in cards["Timeline"].lanes
    assert_no_overlap(cards["Timeline"])
    for stage in ("prefill", "decode"):
        names = [row.name for row in cards[f"Time by layer: {stage}"].rows]
        assert "model.layers.2.mlp.down_proj/MUL_MAT" in names


def test_a_million_events_fit_and_the_page_says_how(cli, browse, out, tmp_path):
    builder = Builder(out)
    builder.round([Op(f"blocks.{n}.mlp", "aten.mm", 1, even(4 + n % 7)) for n in range(2500)])
    first = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in builder.rows.items()}
    for round in range(1, 200):
        shifts = {"round": round, "op": round * 2500}
        shifts |= {f"{name}_ns": round * builder.now for name in ("start", "end", "sync", "fork")}
        tables = {}
        for name, table in first.items():
            columns = {
                key: pc.add(table[key], shifts[key]) if key in shifts else table[key]
                for key in table.column_names
            }
            (tables[name],) = pa.table(columns, SCHEMAS[name]).to_batches()
        builder.writer.commit(tables)
    assert len(opscope.load_run(builder.close()).table("timings")) == 1_000_000

    written = json.loads(cli("report", out, "-o", "page.html", "--json").stdout)
    assert written["size_bytes"] < 15e6
    with browse(tmp_path / "page.html") as report:
        for title, said in (
            ("Timeline", "Aggregated"),
            ("Icicle", "Aggregated"),
            ("layer", "Only"),
        ):
            assert said in report.card(title).locator("figcaption").text_content()


def test_a_diff_of_profiles_is_shown_live_and_saved(tmp_path):
    for name, slow in (("before", 100), ("after", 300)):
        builder = Builder(tmp_path / name)
        for _ in range(5):
            builder.round([Op("embed", "aten.add", 100), Op("head", "aten.mm", slow)])
        builder.close()
    found = opscope.diff(tmp_path / "before", tmp_path / "after", out=tmp_path / "saved")
    assert "The op that lost the most time is in head." in found._repr_html_()
    assert found.to_pandas().query("by == 'layer'").set_index("name").ratio["head"] == 3
    row = cards_of(tmp_path / "saved")["By layer: forward"].rows[0]
    assert row.cells == ("head", "slower", 100 * US, 300 * US, 200 * US, 3)
