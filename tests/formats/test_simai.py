from collections import defaultdict
from pathlib import Path

import pytest
from workload_files import random_step, rows_of, sent, stored, totals_of

import opscope
from opscope.api.runs import open_workload
from opscope.api.workloads.exports import export_workload
from opscope.store.events import Event

SAMPLE = Path(__file__).parent / "samples" / "simai.txt"
SHIPPED = [
    "G13B-M1-C02_GPT13B_megatron_tp8_pp1_mbs1_sp_A100.txt",
    "G175B-M1-C03_GPT175B_megatron_tp8_pp1_mbs1_A100.txt",
    "L7B-D1-C02_Llama7B_deepspeed_zero3_A100.txt",
    "all_reduce.txt",
]


def exported(source, file):
    notes = export_workload(open_workload(source), "simai", file, force=False).notes
    header, count, *rows = (line.split() for line in file.read_text().splitlines())
    assert count == [str(len(rows))]
    return dict(zip(header[1::2], map(int, header[2::2]), strict=True)), rows, " ".join(notes)


def compute_ns(rows):
    return sum(row["duration_ns"] for row in rows if row["op"] == "compute")


def test_forward_runs_down_and_backward_up():
    rows = rows_of(SAMPLE)
    assert [(r["op"], r["members"], r["bytes"] or r["duration_ns"], r["after"]) for r in rows] == [
        ("compute", None, 375000, []),
        ("all_gather", "0-1", 2097152, [0]),
        ("compute", None, 923000, [1]),
        ("all_to_all", "0-2:2", 4194304, [2]),
        ("compute", None, 924000, [3]),
        ("all_to_all", "0-2:2", 4194304, [4]),
        ("all_reduce", "0-4:4", 8192, [5]),
        ("compute", None, 376000, [5]),
        ("reduce_scatter", "0-1", 2097152, [7]),
        ("compute", None, 377000, [8]),
        ("reduce_scatter", "0-6:2", 6497239040, [9]),
    ]


def test_the_first_line_survives(tmp_path):
    settings, *_ = exported(SAMPLE, tmp_path / "copy.txt")
    assert list(settings.values()) == [2, 2, 2, 1, 4, 16, 0, 0, 6291456]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_files_load(shared_data, name):
    file = shared_data / "aicb" / name
    expected, time_ns = defaultdict(lambda: [0, 0]), 0
    for words in map(str.split, file.read_text().splitlines()[2:]):
        for start, group in ((2, "tp"), (5, "tp"), (8, "dp")):
            time_ns += int(words[start]) if int(words[start]) > 1 else 0
            if words[start + 1] != "NONE":
                expected[words[start + 1], group][0] += 1
                expected[words[start + 1], group][1] += int(words[start + 2])
    rows = rows_of(file)
    found = {(op.replace("_", "").upper(), g): total for (op, g), total in totals_of(rows).items()}
    assert (found, compute_ns(rows)) == (expected, time_ns)


@pytest.mark.parametrize("seed", range(25))
def test_a_round_trip_keeps_totals_time_and_the_order_of_forward(tmp_path, seed):
    run = stored(tmp_path / "run", [*random_step(seed), sent("send", "pp", 64, peer=8)])
    _, lines, notes = exported(run, tmp_path / "copy.txt")
    ours, theirs = rows_of(run)[:-1], rows_of(tmp_path / "copy.txt")
    assert (totals_of(ours), compute_ns(ours)) == (totals_of(theirs), compute_ns(theirs))
    assert "left out" not in notes
    assert max(int(line[column]) for line in lines for column in (2, 5, 8)) <= 2 * 10**9

    def order(rows, phase, micro_batch=None):
        chosen = (r for r in rows if r["phase"] == phase and r["bytes"])
        return [r["bytes"] for r in chosen if micro_batch in (None, r["micro_batch"])]

    assert order(ours, "forward") == order(theirs, "forward")
    # The first micro-batch's backward runs last, and then the optimiser.
    ending = order(ours, "backward", 0) + order(ours, "optimizer")
    assert order(theirs, "backward")[-len(ending) :] == ending


def test_zero3_keeps_its_bytes_and_says_what_moved(tmp_path):
    dp = {"members": "0-15"}
    events = [
        sent("all_gather", "dp", 100, "layers.0", **dp),
        sent("all_reduce", "tp", 7, "layers.0", members="0"),
        sent("all_gather", "dp", 100, "layers.0", "backward", **dp),
        sent("reduce_scatter", "dp", 100, "layers.0", "backward", **dp),
        sent("all_reduce", "world", 4, "", "optimizer", **dp),
        sent("broadcast", "dp", 2000, "", "optimizer", **dp),
    ]
    settings, rows, notes = exported(stored(tmp_path / "run", events), tmp_path / "zero.txt")
    assert settings["model_parallel_NPU_group:"] == 1
    # A TP collective at tp=1 makes SimAI's total 9e15 us.
    assert {row[column] for row in rows for column in (3, 6)} == {"NONE"}
    assert [row[9] for row in rows[::-1]] == [
        "ALLGATHER",
        "ALLGATHER",
        "REDUCESCATTER",
        "ALLREDUCE",
    ]
    assert "1 data-parallel collective moved" in notes
    assert "1 broadcast in dp, 2 kB" in notes
    assert "no compute times" in notes


def test_a_pipeline_message_fits_32_bits(tmp_path):
    events = [Event("compute", duration_ns=5), sent("send", "pp", 2**32, peer=8)]
    settings, _, notes = exported(stored(tmp_path / "run", events), tmp_path / "big.txt")
    assert (settings["pp:"], settings["pp_comm:"]) == (2, 2**31 - 1)
    assert "pp_comm was cut" in notes


@pytest.mark.parametrize("separator", ["\t", " ", ",", ";"])
def test_files_saved_on_windows(tmp_path, separator):
    file = tmp_path / "saved.txt"
    file.write_text(SAMPLE.read_text().replace("\t", separator) + "\n", "utf-16", newline="\r\n")
    assert rows_of(file) == rows_of(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n3\n", "\n4\n", ":2: it says 4 rows, but 3 follow"),
        ("\n3\n", "\n", ":2: the number of rows is missing"),
        ("ALLGATHER", "ALL_GATHER", ':4: the forward collective is "ALL_GATHER".* "ALLGATHER"'),
        ("376000", "fast", ':4: the input-gradient time is "fast"'),
        ("8192", "-8192", ':5: the weight-gradient size is "-8192"'),
        ("8192", "8,192", ":5: .* has 13 fields"),
        ("all_gpus: 16", "all_gpus: 6", r":1: tp=2 \* pp=2 does not divide the 6 ranks"),
        ("ep: 2", "ep: 0", ':1: ep is "0"'),
        ("FWD_IN", "FORWARD_IN", ':1: .* closest is "HYBRID_TRANSFORMER_FWD_IN_BCKWD"'),
    ],
)
def test_errors_name_the_line_and_the_value(tmp_path, old, new, message):
    file = tmp_path / "bad.txt"
    file.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(opscope.InputError, match=message):
        opscope.load_run(file)
