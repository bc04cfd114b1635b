"""Tensors that a port saved by name."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from formats.atb_trees import Sink
from models import column, rows
from safetensors.torch import save_file

import opscope
from opscope.api.runs import open_store
from opscope.formats.statistics import STATISTIC_COLUMNS


def npz(tmp_path, keys):
    np.savez(tmp_path / "port.npz", **{key: np.full(2, n) for n, key in enumerate(keys)})
    return tmp_path / "port.npz"


def read_as(tmp_path, keys, names=()):
    found = open_store(npz(tmp_path, keys), names=names).table("tensors").to_pylist()
    return [(r["path"], r["role"], r["index"]) for r in sorted(found, key=lambda r: r["max"])]


@pytest.mark.parametrize(
    "expected",
    [
        {
            "a.b": ("a.b", "output", 0),
            "a.b.output.1": ("a.b", "output", 1),
            "a.b:input": ("a.b", "input", 0),
            "a.b.inputs[1]": ("a.b", "input", 1),
            "c/output": ("c", "output", 0),
            "d.output": ("d", "output", 0),
            "a%2Fb": ("a/b", "output", 0),
            ".": ("", "output", 0),
            ".input": ("", "input", 0),
        },
        {
            key: (key, "output", 0)
            for key in (
                "blk.0.attn_output",
                "input_ids",
                "output",
                "/enc/Add_output_0",
                "a@b",
                "x/y",
            )
        },
        {"fc_input": ("fc", "input", 0), "fc_output": ("fc", "output", 0)},
        {"h.3_output": ("h.3", "output", 0), "norm_output_1": ("norm", "output", 1)},
        {"l.0": ("l.0", "output", 0), "l.0.output": ("l.0.output", "output", 0)},
        {key: (key, "output", 0) for key in ("l.output", "l.output.dense")},
        {"l.output": ("l.output", "output", 0), "l.output.input": ("l.output", "input", 0)},
    ],
)
def test_keys(tmp_path, expected):
    assert read_as(tmp_path, expected) == list(expected.values())


def test_known_names_settle_a_key(tmp_path):
    found = read_as(tmp_path, ["l.output", "fc_output"], names={"l", "l.output", "fc"})
    assert found == [("l.output", "output", 0), ("fc", "output", 0)]


@pytest.mark.parametrize(
    "key",
    ["a/aten.mm#1@backward@round=2@rank=3.input", "a/aten.mm.input@rank=3#1@round=2@backward"],
)
def test_a_printed_name(tmp_path, key):
    run = opscope.load_run(npz(tmp_path, ["b", key]))
    found = run.tensor("a", "input", round=2, kernel="aten.mm", phase="backward", call=1, rank=3)
    assert found.tolist() == [1, 1]


def test_order(tmp_path):
    saved = npz(tmp_path, ["z", "h.10", "h.10.fc", "h.10.input", "h.2@round=1", "h.2"])
    assert column(saved, "max", "tensors") == [0, 3, 2, 1, 5, 4]
    assert column(saved, "path") == ["z", "h.10", "h.10.fc", "h.2", "h.2"]
    assert column(saved, "op", "tensors") == [0, 1, 2, 1, 3, 4]

    save_file({key: torch.ones(1) for key in ("h.10", "h.2", "h.2.fc")}, tmp_path / "a.safetensors")
    assert column(tmp_path / "a.safetensors", "path", "tensors") == ["h.2.fc", "h.2", "h.10"]


def test_statistics_are_the_recorders(tmp_path, out):
    values = torch.randn(3, 700, generator=torch.Generator().manual_seed(0))
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float64, torch.bool)
    tensors = [*map(values.to, dtypes), torch.tensor(7), torch.empty(0, 2), values.log()]
    file = tmp_path / "port.safetensors"
    save_file({f".input.{n}": tensor for n, tensor in enumerate(tensors)}, file)
    with opscope.dump(model := Sink(), out):
        model(*tensors)

    for found, expected in zip(rows(file), rows(out), strict=True):
        for name in (*STATISTIC_COLUMNS, "dtype", "shape", "path", "role", "index"):
            assert found[name] == pytest.approx(expected[name]), name
        assert found["checksum"] == expected["checksum"]

    code = (
        "import opscope, sys; opscope.load_run(sys.argv[1]).table('tensors'); print(*sys.modules)"
    )
    assert (
        "torch"
        not in subprocess.check_output([sys.executable, "-c", code, file], text=True).split()
    )


def test_a_folder_in_any_layout(tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "columns.npy", np.asfortranarray(values))
    void = torch.from_numpy(values).bfloat16().view(torch.int16).numpy().view("V2")
    np.savez_compressed(
        tmp_path / "a.npz", big=values.astype(">f4"), void=void, text=["a"], odd=[{}]
    )
    save_file({"shard": torch.from_numpy(values)}, tmp_path / "b.safetensors")

    run = opscope.load_run(tmp_path)
    for path in ("columns", "big", "void", "shard"):
        assert run.tensor(path).tolist() == values.tolist()
    assert run.manifest["source_format"] == "tensors"
    assert '"odd" is a pickled object, and was left out' in run.notices[-1]


def test_damage_spares_the_other_tensors(tmp_path):
    file = tmp_path / "cut.safetensors"
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, file)
    file.write_bytes(file.read_bytes()[:-1])
    assert column(file, "path") == ["a"]
    assert "lost 1 tensor of 2" in open_store(file).notices()[0]

    np.savez(file := tmp_path / "flipped.npz", a=np.ones(9), b=np.full(9000, 7, np.uint8))
    file.write_bytes(file.read_bytes().replace(b"\7PK", b"\6PK"))
    store = open_store(file)
    assert store.is_whole()
    assert store.table("tensors")["max"].to_pylist() == [1, None]
    assert not store.is_whole()
    assert '"b" is cut off or damaged' in store.notices()[0]


def test_refusals(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("a.npz", "a.safetensors", "a.pt", "a.txt"):
        (tmp_path / name).write_text("some text, and no tensors")
    for path, message in {
        npz(tmp_path, ["a:output", "a/output"]): '"a/output" names the same tensor as "a:output"',
        "a.npz": "cut off, or not a .npz file",
        "a.safetensors": "cut off, or not a .safetensors file",
        "a.pt": "a pickle",
        "a.txt": "give the folder of an opscope run, an ATB dump, msProbe's dump.json",
        "empty": "nor any known kind",
    }.items():
        with pytest.raises(opscope.InputError, match=message):
            open_store(tmp_path / path, salvage=True)
