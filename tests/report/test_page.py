import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.api.reports.writing import write_page
from opscope.report.page import cards as c
from opscope.report.page.document import fragment
from opscope.report.page.spans import _thinned, packed

MARKUP = '</script><img src=x onerror="alert(1)"><a href="http://a.invalid">%{x}</a><!--$x$'


def section_of_every_card(first="layers.0"):
    layers = [first, "layers.1", "layers.10"]
    rows = []
    for index, layer in enumerate(layers):
        rows.append(c.Row([layer, 2e6 * (3 - index)], layer))
        rows.append(c.Row([f"{layer}.mlp", 1e6], f"{layer}.mlp", 1, "bad" if index == 1 else None))
    starts = np.arange(6) * 1000
    spans = c.Spans(starts, starts + 1000, np.zeros(6, int), np.arange(6) % 2, np.arange(6) // 2)
    columns = [c.Column("name", "name"), c.Column("time", "ns", has_bars=True)]
    points = c.Series(first, [1, 2, 3], [5, 7, 6], "points", names=layers, tips=layers)
    bars = c.Series("time", [3e6, 2e6, 1e6], layers, "bars", names=layers)
    cards = [
        c.Table(title="Tree", columns=columns, rows=rows, note=first),
        c.Chart(title="Points", x=c.Axis(first), y=c.Axis("y"), series=[points]),
        c.Chart(title="Bars", x=c.Axis("time", "ns"), y=c.Axis("", "name"), series=[bars]),
        c.Pie(title="Pie", labels=layers, values=[1, 2, 3], unit="count"),
        c.Heat(
            title="Heat",
            x=c.Axis("step", "count"),
            columns=[0, 1],
            rows=layers,
            names=layers,
            values=[[0.1, 0.2], [0, None], [float("nan"), 1e-4]],
            colour=c.Axis(first, "share", is_log=True),
        ),
        c.Icicle(
            title="Icicle",
            nodes=[c.Node("all", None, 7e6), *(c.Node(name, 0, 2e6, name) for name in layers)],
        ),
        c.Timeline(
            title="Timeline",
            spans=spans,
            lanes=[first],
            kinds=[(first, None), ("wait", "warn")],
            labels=[(layer, layer) for layer in layers],
        ),
    ]
    remarks = [c.Remark(f"{first} is slow", f"opscope show run --only {first}", first)]
    facts = [("Model", first)]
    return c.Section(kind="test", title=first, remarks=remarks, facts=facts, cards=cards)


@pytest.fixture
def file(tmp_path):
    write_page([section_of_every_card()], tmp_path / "page.html")
    return tmp_path / "page.html"


def test_a_selection_shows_in_every_view_and_can_be_copied(browse, file):
    with browse(file) as report:
        report.row("Tree", "layers.1").click()
        assert report.selected() == "layers.1"
        for title in ("Points", "Bars", "Heat", "Icicle", "Timeline"):
            assert report.lit(title) == 1, title  # Not layers.10, which only starts alike.
        report.page.click("#copy")
        assert report.copied() == "layers.1"

        for title, index, name in (("Points", 2, "layers.10"), ("Bars", 0, "layers.0")):
            report.page.click("#clear")
            report.click_mark(title, index)
            assert report.selected() == name
            assert "selected" in report.row("Tree", name).get_attribute("class")


def test_a_tree_folds_sorts_and_is_searched(browse, file):
    with browse(file, "dark") as report:

        def names():
            return [row[0] for row in report.rows("Tree")]

        assert names() == ["layers.0", "layers.1", "layers.1.mlp", "layers.10"]
        report.row("Tree", "layers.1").locator("button").click()
        for _ in range(2):
            report.card("Tree").locator("th", has_text="time").click()
        assert names() == ["layers.10", "layers.1", "layers.0"]
        report.page.fill("#search", "10 MLP")
        report.page.press("#search", "Enter")
        assert names() == ["layers.10", "layers.10.mlp"]
        assert report.selected() == "layers.10.mlp"


def test_a_timeline_is_zoomed_dragged_and_clicked(browse, file):
    with browse(file) as report:
        card, mouse = report.card("Timeline"), report.page.mouse

        def window():
            drawing = card.locator(".drawing")
            return [round(float(drawing.get_attribute(f"data-{end}"))) for end in ("from", "to")]

        assert window() == [0, 6000]
        card.get_by_text("+", exact=True).click()
        assert window() == [1500, 4500]
        card.locator("canvas").scroll_into_view_if_needed()
        box = card.locator("canvas").bounding_box()
        right, middle = box["x"] + box["width"] - 20, box["y"] + box["height"] - 15
        mouse.move(right, middle)
        mouse.down()
        mouse.move(box["x"], middle, steps=3)
        mouse.up()
        assert window() == [3000, 6000]
        mouse.click(right, middle)
        assert report.selected() == "layers.10"


def test_names_stay_text(browse, tmp_path):
    section = section_of_every_card(MARKUP)
    write_page([section], tmp_path / "page.html")
    with browse(tmp_path / "page.html") as report:
        report.click_mark("Points")
        assert report.selected() == MARKUP
        assert MARKUP in report.page.locator(".hovertext").text_content()
        assert report.rows("Tree")[0][0] == MARKUP
        assert report.page.locator("main img, main a").count() == 0
    assert "<img" not in fragment(section)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**32), st.integers(50, 400))
def test_merged_spans_keep_the_time_of_each_lane_and_kind(seed, room):
    random = np.random.default_rng(seed)
    durations = random.lognormal(5, 2, 2000).astype(np.int64)
    ends = np.cumsum(durations)
    spans = c.Spans(ends - durations, ends, *random.integers(0, 3, (3, 2000)))

    def totals(of):
        return np.bincount(of.lane * 3 + of.kind, of.end_ns - of.start_ns).tolist()

    merged, said = _thinned(spans, room, None)
    assert len(merged.start_ns) <= room
    assert totals(merged) == totals(spans)
    assert said.startswith("Aggregated: 2,000 spans")


def test_a_tree_is_walked_by_keyboard(browse, file):
    with browse(file) as report:
        report.row("Tree", "layers.0").focus()
        for key in ("ArrowRight", "ArrowDown", "Enter"):
            report.page.keyboard.press(key)
        assert report.selected() == "layers.0.mlp"
        for key in ("ArrowDown", "ArrowLeft"):
            report.page.keyboard.press(key)
        assert "layers.1.mlp" not in [row[0] for row in report.rows("Tree")]


def test_a_narrow_page_fits_and_no_button_leaves_it(browse, file):
    with browse(file) as report:
        report.page.set_viewport_size({"width": 400, "height": 900})
        report.page.wait_for_function("() => document.documentElement.scrollWidth === 400")
        report.page.wait_for_selector("body:not([aria-busy])")
        assert report.card("Points").bounding_box()["height"] > 340
        buttons = report.card("Points").locator(".modebar-btn")
        titles = buttons.evaluate_all("all => all.map(each => each.dataset.title.split(' ')[0])")
        assert titles == ["Zoom", "Pan", "Reset", "Download"]
        with report.page.expect_download() as download:
            buttons.last.dispatch_event("click")
        assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_notices_come_first_and_ticks_can_be_read(browse, tmp_path):
    layers = ["embeddings", "rotary", *map(str, range(30)), "norm", "head"]
    by_depth = c.Series("time", layers, [1] * len(layers), "bars")
    lone = c.Series("all_reduce", [16384], [2_239_780], "points")
    size, rate = c.Axis("size", "bytes", is_log=True), c.Axis("busbw", "bytes/s")
    cards = [
        c.Chart(title="Depth", x=c.Axis(unit="text"), y=c.Axis(), series=[by_depth]),
        c.Chart(title="Lone", x=size, y=rate, series=[lone]),
    ]
    section = c.Section(kind="test", title="", cards=cards, notices=["the machine was busy"])
    write_page([section], tmp_path / "page.html")
    with browse(tmp_path / "page.html") as report:
        notice = report.page.get_by_text("the machine was busy")
        assert notice.bounding_box()["y"] < report.card("Depth").bounding_box()["y"]
        ticks = dict(report.ticks("Depth", "x"))
        assert {"embeddings", "rotary", "0", "norm", "head"} <= ticks.keys()
        assert not any("rotate" in transform for transform in ticks.values())
        rates = [text for text, _ in report.ticks("Lone", "y")]
        assert len(set(rates)) == len(rates) > 2
        assert len(report.ticks("Lone", "x")) <= 7


def test_a_chart_is_drawn_by_the_load_event_and_all_for_a_printer(browse, file):
    watch = """addEventListener("load", () => {
        const undrawn = () => document.querySelectorAll(".drawing:empty").length;
        const atLoad = undrawn();
        dispatchEvent(new Event("beforeprint"));
        window.undrawn = [atLoad, undrawn()];
    })"""
    with browse(file) as report:
        report.page.add_init_script(watch)
        report.page.reload()
        at_load, in_print = report.page.wait_for_function("() => window.undrawn").json_value()
        assert in_print == 0 <= at_load < report.page.locator(".drawing").count()


def test_of_very_many_labels_the_longest_are_kept():
    number = np.arange(5000)
    spans = c.Spans(number * 10**4, number * (10**4 + 1), 0 * number, 0 * number, number)
    labels = [(str(n), None) for n in number]
    data, said = packed(
        c.Timeline(title="", spans=spans, lanes=[""], kinds=[], labels=labels), 5000
    )
    assert data["labels"][1:] == labels[1000:]
    assert said == "Only the 4,000 ops that took longest have their names."
