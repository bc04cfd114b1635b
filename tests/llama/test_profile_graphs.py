"""The llama.cpp profiler on graphs whose answers are known, and on programs that end badly."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gguf_models import llama_program

import opscope

PROGRAM = Path(__file__).with_name("ggml_program.py")
MOST_OF_THE_WAIT_NS = 400_000_000


@pytest.fixture
def scene():
    libraries = Path(llama_program("llama-bench")).resolve().parents[1] / "lib"
    if not (libraries / "libggml-cpu.so").exists():
        pytest.skip(f"libggml-cpu.so is not in {libraries}")
    return lambda *words: ["--", sys.executable, PROGRAM, libraries, *words]


def nodes_by_round(out):
    found = {}
    for span in opscope.load_run(out).table("spans").to_pylist():
        if span["state"] != "round":
            found.setdefault((span["rank"], span["round"]), []).append(span["name"])
    return found


def test_waits_and_barriers_land_on_their_nodes_and_threads(cli, scene, out):
    cli("profile", "-o", out, *scene("awkward"))

    run = opscope.load_run(out)
    spans = {span["op"]: span for span in run.table("spans").to_pylist()}
    rows = {(spans[r["op"]]["name"], r["thread"]): r for r in run.table("timings").to_pylist()}
    assert rows["slow", 1]["sync_ns"] - rows["slow", 1]["start_ns"] > MOST_OF_THE_WAIT_NS
    assert rows["slow", 0]["end_ns"] >= rows["slow", 1]["sync_ns"]
    assert rows["slow", 0]["sync_ns"] < rows["slow", 1]["sync_ns"]
    barriers = {"slow": 0, "empty": 0, "empty too": 0, "product": 1, "last|one": 0}
    for thread in (0, 1):
        mine = [rows[name, thread] for name in barriers]
        assert [row["inner_barriers"] for row in mine] == list(barriers.values())
        instants = [row[name] for row in mine for name in ("start_ns", "sync_ns", "end_ns")]
        assert instants == sorted(instants)
    assert not run.notices

    [product] = [span for span in spans.values() if span["name"] == "product"]
    assert product["input_shapes"] == [[8, 8, 1, 1], [8, 1, 1, 1]]
    assert (product["flops"], product["moved_bytes"]) == (2 * 8 * 8, 4 * (64 + 8 + 8))


def test_graphs_that_run_at_once_stay_apart(cli, scene, out):
    cli("profile", "-o", out, *scene("together"))

    assert sorted(nodes_by_round(out).values()) == [["left"] * 4] * 3 + [["right"] * 7] * 3
    threads = opscope.load_run(out).table("timings")["thread"].to_pylist()
    assert threads == [0, 1] * (4 + 7) * 3


def test_a_forked_child_has_its_own_rank_and_no_file_is_trampled(cli, scene, out, tmp_path):
    cli("profile", "-o", out, *scene("forking"))

    expected = {(0, 0): ["before"] * 2, (0, 1): ["after"] * 4, (1, 0): ["child"] * 3}
    assert nodes_by_round(out) == expected
    assert (tmp_path / "own.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "whom"), [("SIGSEGV", "self"), ("SIGINT", "group"), ("SIGKILL", "group")]
)
def test_a_program_that_is_cut_short_leaves_its_finished_rounds(scene, out, name, whom):
    command = [sys.executable, "-m", "opscope", "profile", "-o", out, *scene("ending", name, whom)]
    # In a session of its own, so that its group is only opscope and the program.
    done = subprocess.run(command, capture_output=True, start_new_session=True, timeout=120)

    assert done.returncode == (-9 if name == "SIGKILL" else 128 + signal.Signals[name])
    assert nodes_by_round(out) == {(0, 0): ["whole"] * 5, (0, 1): ["whole"] * 5}
    [notice] = opscope.load_run(out).notices
    assert ("opscope was killed" if name == "SIGKILL" else name) in notice


def test_one_ctrl_c_too_many_loses_no_round(scene, out):
    command = [sys.executable, "-m", "opscope", "profile", "-o", out, *scene("impatient", out)]
    subprocess.run(command, cwd=out.parent, capture_output=True, timeout=200)

    run = opscope.load_run(out)
    assert (len(run.table("rounds")), run.notices) == (200, [])


def test_dropped_events_are_counted_and_shown(cli, scene, out):
    done = cli("profile", "-o", out, *scene("many", 10), env={"OPSCOPE_GGML_MAX_BYTES": "600000"})

    run = opscope.load_run(out)
    dropped = sum(
        json.loads(s)["dropped_events"] for s in run.table("rounds")["settings"].to_pylist()
    )
    assert 0 < dropped == 10_000 - len(run.table("timings")) < 10_000
    assert f"{dropped:,}" in done.stdout


def test_a_million_events_take_flat_memory(scene, tmp_path):
    script = """
import sys
from pathlib import Path
from opscope.api.running.executables import Executable
from opscope.api.llama.profiling import record_profile
record_profile(Executable(sys.argv[2:]), Path("run"), force=True)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""

    def peaks_kb(rounds):
        command = [sys.executable, "-c", script, *scene("many", str(rounds))]
        ours = subprocess.check_output(command, cwd=tmp_path, timeout=200)
        return int((tmp_path / "peak.txt").read_text()), int(ours)

    few, all_ = peaks_kb(250), peaks_kb(1000)
    assert len(opscope.load_run(tmp_path / "run").table("timings")) == 1_000_000
    assert all_[0] - few[0] < 4_000  # Kept in memory, the events would take 36 MB more,
    assert all_[1] - few[1] < 60_000  # and their rows 300 MB.


@pytest.mark.parametrize("command", ["profile", "dump"])
def test_a_program_without_ggml_or_that_is_missing_gets_a_message(cli, out, command):
    assert "true: has no ggml in it" in cli(command, "-o", out, "--", "true", code=2).stderr
    assert not out.exists()
    assert "llama-nope: no such program" in cli(command, "--", "llama-nope", code=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["-static"], "is a static binary"), ([], "has ggml linked in statically")],
)
def test_a_static_program_is_refused_before_it_runs(cli, tmp_path, flags, message):
    source = 'int puts(const char *); int main(void) { puts("cplan->n_threads > 0"); }'
    command = ["cc", *flags, "-x", "c", "-", "-o", tmp_path / "program"]
    if not shutil.which("cc") or subprocess.run(command, input=source.encode()).returncode:
        pytest.skip("no C compiler that can build this")

    done = cli("profile", "--", "./program", code=2)

    assert f"./program: {message}" in done.stderr
    assert not done.stdout
