"""`opscope show` on profiles whose every time is known."""

import json
import shlex
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from profiles import US, Builder, Op, even, model_ops

import opscope
from opscope.api.profiles.views import view_of
from opscope.ops.selector import parse_selectors
from opscope.report.plain import plain
from opscope.store.run import RunFolder
from opscope.timing import columns
from opscope.timing.choice import Wanted
from opscope.timing.machine import peaks_of, store_peaks

SAMPLES = Path(__file__).parents[1] / "store" / "samples" / "v1"
PARTS = ("work", "serial", "wake_up", "barrier", "inner_wait")


def view(folder, by=None, only=(), warm_up=None):
    found = view_of(RunFolder(folder), Wanted(parse_selectors(only), warm_up=warm_up), by, None)
    return plain(found.data), "\n".join(found.lines)


def parts(row):
    return [pytest.approx(row[f"{name}_ns"] / US) for name in PARTS]


def named(rows):
    return {row["name"]: row for row in rows}


@pytest.fixture
def run(out):
    builder = Builder(out).round(model_ops(50), warm_up=True)
    for _ in range(3):
        builder.round(model_ops())
    return builder.close(peaks=(100e9, 10e9))


def test_time_is_split_and_the_tools_own_kept_apart(cli, run):
    (section,) = json.loads(cli("show", run, "--json").stdout)["sections"]
    assert (section["name"], section["rounds"], section["warm_up_left_out"]) == ("forward", 3, 1)
    times = section["round_ns"], section["ops"]["time_ns"], section["between_ops_ns"]
    assert (*times, section["own_ns"]) == (275 * US, 270 * US, 5 * US, 10 * US)

    mm = section["by_kind"][0]
    assert (mm["name"], mm["calls"], parts(mm)) == ("aten.mm", 2, [146, 20, 10, 40, 4])
    assert [mm["flops_per_s"], mm["bytes_per_s"]] == pytest.approx([10e9, 2e9])
    assert [mm["flops_of_peak"], mm["bytes_of_peak"]] == pytest.approx([0.1, 0.2])
    layers = {r["name"]: (r["time_ns"] / US, r["peak_memory_bytes"]) for r in section["by_layer"]}
    assert layers == {"blocks.0": (130, 1000), "blocks.1": (130, 2000), "embed": (10, 100)}
    caller, worker = section["by_thread"]
    assert (parts(caller), caller["idle_ns"]) == ([192, 70, 0, 0, 8], 0)
    assert (parts(worker), worker["idle_ns"]) == ([100, 0, 20, 80, 0], 70 * US)


def test_the_answer_comes_first_and_the_suggested_commands_run(cli, run):
    lines = cli("show", run).stdout.splitlines()
    assert lines[0] == "Forward takes 275 us a round on 2 threads."
    assert len(lines) <= 40
    assert "Left out as warm-up: 1 round of forward." in lines
    for _ in range(3):
        lines = cli(*shlex.split(lines[-1].removeprefix("Next: opscope "))).stdout.splitlines()
    assert lines[0].startswith("trace.json: ")


@pytest.mark.parametrize("by", ["kind", "layer", "module", "op"])
def test_each_printed_name_selects_its_row(run, by):
    for row in view(run, by)[0]["sections"][0][f"by_{by}"]:
        selector = f"*/{row['name']}" if by == "kind" else row["name"]
        assert view(run, by, [selector])[0]["sections"][0]["ops"]["time_ns"] == row["time_ns"]


def test_selectors_and_warm_up_choose_the_rounds(run):
    def summary(**options):
        (section,) = view(run, **options)[0]["sections"]
        return section["rounds"], section["ops"]["time_ns"] / US, section["is_warm_up"]

    assert summary(only=["layer:1@round=2-"]) == (2, 130, False)
    assert summary(only=["embed@round=0"]) == (1, 500, True)
    assert summary(warm_up=0) == (4, 270 * 53 / 4, False)
    assert summary(warm_up=3) == (1, 270, False)
    assert named(view(run, "module")[0]["sections"][0]["by_module"])["blocks.*.mlp"]["calls"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "blocks.1.mpl"], 'closest is "blocks.1.mlp"'),
        (["--only", "embed@backward"], "nothing ran with that call, phase, round or rank"),
        (["--by", "layers"], 'closest is "layer"'),
    ],
)
def test_bad_options_are_refused(cli, run, words, message):
    assert message in cli("show", run, *words, code=2).stderr


def test_stages_and_phases_stay_apart_and_warm_up_stands_in(out):
    builder = Builder(out).round(model_ops(4), warm_up=True, tokens=16)
    for number in (1, 2):
        ops = [*model_ops(), Op("embed", "aten.sum", serial=7, phase="backward")]
        builder.round(ops, "decode", number=number, tokens=1)
        builder.round([Op("Loss", "aten.mean", serial=30)], "decode", root="Loss", number=number)
    data, text = view(builder.close())
    found = [(s["name"], s["rounds"], s["ops"]["time_ns"] / US) for s in data["sections"]]
    assert found == [("prefill", 1, 1080), ("decode", 2, 300), ("decode backward", 2, 7)]
    assert "Only warm-up ran of prefill" in text
    assert text.startswith("Decode takes 306 us a round on 2 threads (3,268.0 tokens/s).")


def test_what_is_missing_is_said(out):
    ops = [
        Op("blocks.0", "MUL_MAT", serial=40, columns={"backend": "BLAS"}),
        Op("blocks.0", "RMS_NORM", regions=even(20)),
        Op("blocks.0", "MUL", columns={"state": "fused"}),
    ]
    builder = Builder(out, "llama.cpp").round(ops, dropped_events=7).round(ops, dropped_events=2)
    data, text = view(out)  # It is still open, as after a kill.
    builder.close()
    ops = data["sections"][0]["ops"]
    assert (ops["unseen_ns"], ops["serial_ns"], ops["calls"]) == (40 * US, 0, 2)
    for said in ("Dropped: 9 events", "40 us in BLAS", "1 fused", "did not finish"):
        assert said in text


def test_ranks_are_averaged_and_the_slowest_named(out):
    for scale in (1, 3):
        Builder(out).round(model_ops(scale)).close()
    data, text = view(out, "thread")
    assert data["sections"][0]["round_ns_by_rank"] == {0: 275 * US, 1: 815 * US}
    assert [row["work_ns"] / US for row in data["sections"][0]["by_thread"]] == [192, 100, 576, 300]
    assert "the slowest is rank 1" in text
    assert view(out, only=["@rank=1"])[0]["sections"][0]["round_ns"] == 815 * US


def test_the_size_of_a_chunk_changes_nothing(run, monkeypatch):
    whole = view(run), view(run, "node")
    monkeypatch.setattr(columns, "_CHUNK_ROWS", 3)
    monkeypatch.setattr("opscope.store.tables._BATCH_ROWS", 2)
    assert (view(run), view(run, "node")) == whole


def test_memory_does_not_grow_with_the_calls_of_a_round(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_CHUNK_ROWS", 1000)
    monkeypatch.setattr("opscope.store.tables._BATCH_ROWS", 1000)

    def peak_bytes(calls):
        ops = [Op("cell", "aten.add", regions=even(4))] * calls
        folder = Builder(tmp_path / str(calls)).round(ops).close()
        tracemalloc.start()
        (section,) = view(folder)[0]["sections"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert parts(section["ops"]) == [2 * calls, 0, 0, 0, 0]
        assert section["by_op"][0]["name"] == "cell/aten.add#256-"
        return peak

    assert peak_bytes(2000) * 1.5 > peak_bytes(12000)


def test_a_profile_with_no_ops_says_so(out):
    assert view(Builder(out).close())[1].startswith("No op was recorded.")


def test_peaks_are_measured_once_and_travel_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second = (Builder(tmp_path / n, threads=1).round(model_ops()).close() for n in "ab")
    store_peaks(first)
    monkeypatch.setattr(sys, "executable", "no-such-python")
    store_peaks(second)
    shutil.rmtree(tmp_path / "cache")
    peaks = peaks_of(RunFolder(first), 1)
    assert peaks == peaks_of(RunFolder(second), 1)
    assert 1e8 < peaks.flops_per_s < 1e13
    assert 1e8 < peaks.bytes_per_s < 1e12
    assert view(second)[0]["sections"][0]["peak_flops_per_s"] == peaks.flops_per_s


def test_columns_that_a_run_lacks_read_as_null(run):
    for table, column in (("timings", "inner_wait_ns"), ("spans", "flops")):
        file = run / table / "rank-0.parquet"
        older = pq.read_table(file).drop_columns(column)
        pq.write_table(older, file)
        if table == "spans":  # In its other form.
            with pa.ipc.new_stream(file.with_suffix(".arrows"), older.schema) as stream:
                stream.write_table(older)
        assert set(opscope.load_run(run).table(table)[column].to_pylist()) == {None}
    ops = view(run)[0]["sections"][0]["ops"]
    assert (ops["flops_per_s"], parts(ops)) == (None, [150, 70, 10, 40, 0])


def test_the_sample_of_version_1_opens():
    # Two Linear layers with a GELU between them, called three times on 2 threads.
    run = opscope.load_run(SAMPLES / "profile")
    assert (run.manifest["format_version"], run.manifest["kind"]) == (1, "profile")
    assert set(run.table("timings")["thread"].to_pylist()) == {0, 1}
    (section,) = view(run.folder)[0]["sections"]
    assert (section["rounds"], section["warm_up_left_out"]) == (2, 1)
    addmm = named(section["by_kind"])["aten.addmm"]
    assert addmm["calls"] == 2
    assert addmm["flops_per_s"] * addmm["time_ns"] / 1e9 == pytest.approx(4 * 256**3, rel=0.01)
    assert 0 < addmm["flops_of_peak"] < 2
    assert "256 x 256:256 x 256:256 -> 256:256" in run.summary("node")


def test_kernels_beyond_the_model_have_layers_that_can_be_selected(out):
    step = Op("", "aten.add", regions=even(80), columns={"layer": "(optimizer)"})
    Builder(out).round([Op("", "aten.add", serial=10), step]).close()
    layers = {row["name"]: parts(row) for row in view(out)[0]["sections"][0]["by_layer"]}
    assert layers == {"(optimizer)": [40, 0, 0, 0, 0], ".": [0, 10, 0, 0, 0]}
    assert parts(view(out, only=["(optimizer)"])[0]["sections"][0]["ops"]) == [40, 0, 0, 0, 0]
    assert "Forward includes 40 us in (optimizer)" in view(out)[1]


def test_a_dump_refuses_a_profiles_options(cli):
    assert "--by is for profiles" in cli("show", SAMPLES, "--by", "op", code=2).stderr


def test_reading_does_not_import_torch(run, tmp_path):
    commands = [["show", run], ["diff", run, run], ["export", run, "--format", "perfetto"]]
    program = (
        "import sys\nfrom opscope.cli.main import app\n"
        f"for words in {[list(map(str, words)) for words in commands]}:\n"
        "    assert not app(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)


def test_a_kernel_that_the_root_and_the_optimiser_share_is_booked_to_each(out):
    def ops(layer, count, work):
        return [Op("", "aten.mul_", regions=even(work), columns={"layer": layer})] * count

    builder = Builder(out).round([*ops("(optimizer)", 300, 2), *ops("(outside)", 300, 4)])
    builder.round([*ops("", 1, 20), *ops("(outside)", 1, 40)]).close()
    layers = {row["name"]: parts(row) for row in view(out)[0]["sections"][0]["by_layer"]}
    work = {"(optimizer)": 300 / 2, "(outside)": (600 + 20) / 2, ".": 10 / 2}
    assert layers == {name: [us, 0, 0, 0, 0] for name, us in work.items()}


def test_a_model_that_ran_only_in_warm_up_is_named(out):
    builder = Builder(out).round(model_ops(), warm_up=True).round(model_ops())
    builder.round([Op("Vae", "aten.mm", 900)], root="Vae", number=0, warm_up=True).close()
    assert 'ran only in warm-up: "Vae"; --warm-up 0' in view(out)[1]
    data, text = view(out, warm_up=0)
    assert data["sections"][0]["by_layer"][0]["name"] == "Vae"
    assert "only in warm-up" not in text


def test_a_summary_checks_its_arguments(run):
    found = opscope.load_run(run)
    assert found.summary(only=None) == found.summary()
    for options in ({"by": 3}, {"limit": -1}, {"limit": "3"}):
        with pytest.raises(opscope.InputError, match=next(iter(options))):
            found.summary(**options)
