"""What can still be read of a run that is cut off, damaged or newer."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from formats.atb_trees import TOKENS, Net

import opscope
from opscope.api.runs import open_store

SAMPLE_V1 = Path(__file__).parent / "samples" / "v1"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("whole"), Net()
    with torch.no_grad(), opscope.dump(model, folder, task="all", depth="kernel"):
        for _ in range(3):
            model(TOKENS)
    return open_store(folder)


@pytest.fixture
def copy(whole, out):
    return shutil.copytree(whole.folder, out)


def salvage(folder):
    return open_store(folder, salvage=True)


def cut(file, share=0.5):
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])


def test_a_whole_run_reads_as_ever(whole):
    store = salvage(whole.folder)
    assert all(store.table(name) == whole.table(name) for name in ("tensors", "ops", "rounds"))
    assert (store.is_whole(), store.notices(), store.manifest) == (True, [], whole.manifest)


def test_a_killed_run():
    store = salvage(SAMPLE_V1)
    assert store.table("tensors") == open_store(SAMPLE_V1).table("tensors")
    assert not store.is_whole()
    assert not open_store(SAMPLE_V1).is_whole()
    assert "rank 1 " in store.notices()[0]


def test_a_newer_format(whole, copy):
    (copy / "manifest.json").write_text(json.dumps(whole.manifest | {"format_version": 9}))
    table = whole.table("tensors")
    newer = table.drop_columns(["sketch", "max"]).append_column("median", table["mean"])
    newer = newer.append_column("max", table["max"].cast(pa.float32()))
    pq.write_table(newer, copy / "tensors" / "rank-0.parquet")

    store = salvage(copy)
    found = store.table("tensors")
    assert found.drop_columns("sketch") == table.drop_columns("sketch")
    assert found["sketch"].null_count == len(table)
    assert "format version 9" in store.notices()[0]
    assert store.is_whole()


@pytest.mark.parametrize("name", ["manifest.json", "ranks/0.json"])
@pytest.mark.parametrize(("harm", "word"), [(cut, "cut off"), (Path.unlink, "missing")])
def test_a_lost_description(whole, copy, name, harm, word):
    harm(copy / name)
    store = salvage(copy)
    assert store.table("ops") == whole.table("ops")
    assert store.manifest["model"] == store.rank_record(0)["model"] == whole.manifest["model"]
    assert f"{name}: {word}" in store.notices()[0]
    assert not store.is_whole()


def test_a_cut_stream_is_noticed_on_reading(whole, copy):
    table, file = whole.table("tensors"), copy / "tensors" / "rank-0.arrows"
    file.with_suffix(".parquet").unlink()
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, len(table) // 3)
    cut(file, 0.9)

    store = salvage(copy)
    assert store.is_whole()
    assert store.table("tensors") == table[: len(table) // 3 * 2]
    assert "rank-0.arrows: cut off or damaged after" in store.notices()[0]
    assert not store.is_whole()


def test_a_damaged_row_group_spares_the_others(whole, copy):
    table, file = whole.table("tensors"), copy / "tensors" / "rank-0.parquet"
    pq.write_table(table, file, row_group_size=len(table) // 3)
    with file.open("r+b") as stream:
        stream.seek(pq.read_metadata(file).row_group(1).column(0).data_page_offset)
        stream.write(b"\xff" * 20)
    store = salvage(copy)
    assert set(store.table("tensors")["round"].to_pylist()) == {0, 2}
    assert "part 2 of 3 is damaged" in store.notices()[0]


@pytest.mark.parametrize("harm", [cut, Path.unlink])
def test_lost_ops_are_rebuilt(whole, copy, harm):
    harm(copy / "ops" / "rank-0.parquet")
    store = salvage(copy)
    columns = ["path", "kernel", "phase", "round", "call", "op", "parent"]
    assert store.table("ops", columns) == whole.table("ops", columns)
    for found, op in zip(*(each.table("ops").to_pylist() for each in (store, whole)), strict=True):
        if not op["kernel"]:
            assert (found["type"], found["execution"]) == (op["type"], op["execution"])
    assert "rebuilt from its tensors" in store.notices()[-1]


def test_lost_tensors_and_payloads(copy):
    shutil.rmtree(copy / "payloads")
    store = salvage(copy)
    with pytest.raises(opscope.InputError, match="missing or damaged"):
        store.payload(store.table("tensors").to_pylist()[0])
    assert not store.is_whole()

    shutil.rmtree(copy / "tensors")
    assert salvage(copy).notices() == [f"{copy}/tensors/rank-0.parquet: missing"]
