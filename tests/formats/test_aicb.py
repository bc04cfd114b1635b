import csv
from collections import defaultdict
from pathlib import Path

import pytest
from workload_files import random_step, rows_of, sent, stored, totals_of

import opscope
from opscope.api.runs import open_workload
from opscope.api.workloads.exports import export_workload
from opscope.store.workloads import read_events

SAMPLE = Path(__file__).parent / "samples" / "aicb_result.csv"
SHIPPED = [
    "A100_example.csv",
    "G13B-M1-C02_GPT13B_megatron_tp8_pp1_mbs1_sp.csv",
    "L7B-D1-C01_Llama7B_zero2_mbs1.csv",
    "L7B-D1-C02_Llama7B_zero3_mbs1.csv",
    "all_to_all_workload.csv",
]


def exported(source, file):
    export_workload(open_workload(source), "aicb", file, force=False)
    return file


def lines_of(file):
    lines = [line for line in file.read_text().splitlines() if not line.startswith("[")]
    return list(csv.DictReader(lines))


def test_a_result_is_read():
    fields = ("op", "members", "bytes", "phase", "step", "duration_ns", "after")
    rows = rows_of(SAMPLE)
    assert [tuple(row[name] for name in fields) for row in rows] == [
        ("broadcast", "0-1", 24, "forward", -1, 250_000, []),
        ("compute", None, None, "forward", 0, 750_000, [0]),
        ("all_reduce", "0-1", 2097152, "forward", 0, 125_000, [1]),
        ("all_reduce", "0-1", 2097152, "backward", 0, 500_000, [2]),
        ("reduce_scatter", "0-6:2", 6497239040, "optimizer", 0, 250_500_000, [2]),
        ("all_gather", "0-6:2", 3248619520, "optimizer", 0, 125_250_000, [4]),
    ]
    assert (rows[1]["gemm"], rows[1]["flops"]) == ([1, 2048, 1024, 512], 2 * 2048 * 1024 * 512)


def test_other_ranks_get_their_own_groups_and_roots():
    events = read_events(open_workload(SAMPLE), 5)
    assert (events[0].members, events[0].peer, events[-1].members) == ("4-5", 4, "1-7:2")


def test_a_world_size_fills_in_a_group_that_has_none(tmp_path):
    file = tmp_path / "old.csv"
    file.write_text(
        "comm_type,comm_group,msg_size,count\nCommType.all_to_all,CommGroup.dp_group,8,3"
    )
    assert [row["members"] for row in rows_of(file)] == [None] * 3
    assert opscope.load_run(file).notices == ["the file does not say how many ranks are in dp"]
    assert read_events(open_workload(file, world_size=4), 2)[0].members == "0-3"


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_files_load_and_are_written_back(shared_data, tmp_path, name):
    file = shared_data / "aicb" / name
    expected = defaultdict(lambda: [0, 0])
    for line in lines_of(file):
        if line["comm_type"] != "CommType.epoch_end":
            group = line["comm_group"][10:].removesuffix("_group").replace("all", "world")
            total = expected[line["comm_type"][9:], group]
            total[0] += 1
            total[1] += float(line["msg_size"])
    assert totals_of(rows_of(file)) == expected

    copy = exported(file, tmp_path / "copy.csv")
    for theirs, ours in zip(lines_of(file), lines_of(copy), strict=True):
        assert all(ours[name] == theirs[name] for name in ("comm_type", "comm_group", "stage"))
        assert float(ours["msg_size"]) == float(theirs["msg_size"])
        times = [float(row["_elapsed_time"].replace("None", "-1")) for row in (ours, theirs)]
        assert times[0] == pytest.approx(times[1], abs=1e-6)


def test_bandwidth_is_in_aicbs_units(tmp_path):
    copy = exported(SAMPLE, tmp_path / "copy.csv")
    for theirs, ours in zip(lines_of(SAMPLE), lines_of(copy), strict=True):
        assert all(float(ours[name]) == float(theirs[name]) for name in ("algbw", "busbw"))


@pytest.mark.parametrize("seed", range(15))
def test_a_round_trip_keeps_every_event(tmp_path, seed):
    transfers = [sent("send", "pp", 64, peer=8), sent("recv", "pp", 64, "", "backward", peer=8)]
    run = stored(tmp_path / "run", random_step(seed) + transfers)
    copy = exported(run, tmp_path / "copy.csv")
    fields = ("op", "path", "phase", "group", "members", "bytes", "peer", "duration_ns", "after")
    ours, theirs = ([[row[f] for f in fields] for row in rows_of(each)] for each in (run, copy))
    assert ours == theirs
    assert opscope.load_run(copy).manifest["workload"]["world_size"] == 16


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (
            lambda text: (
                text.replace(",", ";")
                .replace(";0.", ";0,")
                .replace("0.5;", "0,5;")
                .replace("1.5;", "1,5;")
                .replace("5.25;", "5,25;")
            ),
            "utf-8",
        ),
        (
            lambda text: "[rank0 ~ rank7],,,,,,,,,,,\n" + text.replace("None", "") + ",,,,\n",
            "utf-8",
        ),
    ],
)
def test_files_saved_by_spreadsheets(tmp_path, change, encoding):
    file = tmp_path / "saved.csv"
    file.write_bytes(change(SAMPLE.read_text()).encode(encoding))
    assert rows_of(file) == rows_of(SAMPLE)


def test_rounding_by_a_spreadsheet_is_pointed_out(tmp_path):
    file = tmp_path / "saved.csv"
    file.write_text(SAMPLE.read_text().replace("6497239040", "6.5E+09"))
    assert "saved.csv:7: a spreadsheet has rounded" in opscope.load_run(file).notices[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("all_gather", "all_gathre", ':8: "comm_type" is "CommType.all_gathre".* "all_gather"'),
        ("dp_group,4,32", "pd_group,4,32", ':8: "comm_group" is "CommGroup.pd_group"'),
        ("CommGroup.dp_group,4,32", "None,4,32", ':8: "comm_group" is empty'),
        ("3248619520", "lots", ':8: "msg_size" is "lots"; write a number'),
        ("3248619520", "-4", ':8: "msg_size" is "-4"'),
        ("3248619520", "1e400", ':8: "msg_size" is "1e400"'),
        ("3248619520", "", ':8: "msg_size" is empty'),
        ("4,32", "2.5,32", ':8: "comm_group_size" is "2.5"; write a whole number'),
        ("(512 1024)", "(512 x)", ':4: "msg_size"'),
        ("msg_size", "size", '"msg_size" is no column'),
        (",380.5,0.0,0.0,1", "", ":9: .* has 8 cells"),
    ],
)
def test_errors_name_the_line_and_the_value(tmp_path, old, new, message):
    file = tmp_path / "bad.csv"
    file.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(opscope.InputError, match=message):
        opscope.load_run(file)


def test_a_path_cannot_break_a_row(tmp_path):
    run = stored(tmp_path / "run", [sent("all_reduce", "my group", 8, 'a,"b\n', members="0-1")])
    [row] = rows_of(exported(run, tmp_path / "copy.csv"))
    assert (row["path"], row["group"], row["bytes"]) == ("a__b_", "my_group", 8)
