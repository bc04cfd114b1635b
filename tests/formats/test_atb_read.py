import math
import os
import struct
import subprocess
import sys

import pytest
import torch

import opscope
from opscope.formats.atb import is_atb

ROUND = "atb_dump_data/data/0_1/0"
HEADER = (
    "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,"
    "Max,Min,Mean,Norm,Tensor Path\n"
)
VALUES = struct.pack("<2f", 1, 2)


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def bin_file(data=VALUES, dtype=0, dims="2", format=2):
    return (
        f"$Version=1.0\n$Object.Count=1\n$Object.Length={len(data)}\nformat={format}\n"
        f"dtype={dtype}\ndims={dims}\n$Object.data=0,{len(data)}\n$End=1\n"
    ).encode() + data


def stub(refers_to, dims="2"):
    return (
        "$Version=1.0\n$Object.Count=0\n$Object.Length=0\nformat=2\n"
        f"dtype=0\ndims={dims}\ndata={refers_to}\n$End=1\n"
    )


def columns(run, *names):
    return [tuple(row.values()) for row in run.table("tensors").select(names).to_pylist()]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_the_originals_stubs_are_followed(shared_data, level):
    run = opscope.load_run(shared_data / "atb" / f"filter{level}")

    assert run.tensor("0_Layer.0_Norm", role="input").tolist() == [[1, -2], [3, 4]]
    assert run.tensor("0_Layer").tolist() == [[5, 6], [7, 8]]
    tiny = torch.tensor([[1e-8, 2e-8], [-3e-8, 1e-9]])
    assert torch.equal(run.tensor("0_Layer.1_Linear", role="input"), tiny)
    if level < 2:
        assert torch.equal(run.tensor("0_Layer.0_Norm", kernel="atb.Norm"), tiny)
    else:
        with pytest.raises(opscope.InputError, match="were not stored"):
            run.tensor("0_Layer.0_Norm", kernel="atb.Norm")
    assert run.notices == []


def test_statistics_come_from_the_bytes_and_the_dropped_row_is_there(shared_data):
    run = opscope.load_run(shared_data / "atb" / "filter1")

    found = columns(run, "path", "index", "shape", "min", "max", "nan_count", "neg_inf_count")
    assert found[-4:] == [
        ("1_Edge", 0, [2, 2], 1, 3, 1, 0),
        ("1_Edge", 1, [2, 2], 1, 3, 0, 1),
        ("1_Edge", 2, [2, 2], 1, 3, 0, 0),
        ("1_Edge", 4, [], 7, 7, 0, 0),
    ]
    assert found[5][3:5] == pytest.approx((-3e-8, 2e-8), rel=1e-6, abs=0)
    ops = run.table("ops").select(["id", "type", "parent"]).to_pylist()
    assert [tuple(op.values()) for op in ops] == [
        ("0", "Layer", None),
        ("0_0", "Norm", 0),
        ("0_0_0", "NormKernel", 1),
        ("0_1", "Linear", 0),
        ("1", "Edge", None),
    ]


@pytest.mark.parametrize("depth", range(5))
def test_any_folder_down_to_the_round_stands_for_the_dump(shared_data, depth):
    folder = shared_data.joinpath("atb", "filter1", *ROUND.split("/")[:depth])
    assert opscope.load_run(folder).table("tensors").num_rows == 12


def test_reading_imports_no_torch(shared_data):
    code = (
        "import sys, opscope\n"
        "assert opscope.load_run(sys.argv[1]).table('tensors')['checksum'].null_count == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, shared_data / "atb" / "filter1"], check=True)


def test_processes_are_ranks_and_folders_are_rounds(tmp_path):
    for value, name in enumerate(["10_7/0", "2_9/0", "2_9/12"]):
        file = tmp_path / "atb_dump_data/data" / name / "0_Op/after/outtensor0.bin"
        put(file, bin_file(struct.pack("<f", value), dims="1"))
    put(tmp_path / "manifest.json", '{"name": "some other program"}')

    assert columns(opscope.load_run(tmp_path), "rank", "round", "device", "max") == [
        (0, 0, "npu:2", 1),
        (0, 12, "npu:2", 2),
        (1, 0, "npu:10", 0),
    ]


def test_other_folders_are_not_dumps(tmp_path):
    (tmp_path / "0" / "notes").mkdir(parents=True)
    assert not is_atb(tmp_path)
    assert not is_atb(tmp_path / "nowhere")
    (tmp_path / "atb_dump_data" / "data").mkdir(parents=True)
    with pytest.raises(opscope.InputError, match="no round has been dumped here"):
        opscope.load_run(tmp_path)


CODES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    16: "complex64",
    17: "complex128",
    27: "bfloat16",
    35: "float8_e5m2",
    36: "float8_e4m3fn",
    37: "float8_e8m0fnu",
}


@pytest.mark.parametrize(("code", "name"), CODES.items())
def test_statistics_of_every_dtype_agree_with_torch(tmp_path, code, name):
    data = bytes(range(256))
    tensor = torch.frombuffer(bytearray(data), dtype=getattr(torch, name))
    put(tmp_path / ROUND / "0_Op/after/outtensor0.bin", bin_file(data, code, len(tensor)))

    (row,) = opscope.load_run(tmp_path).table("tensors").to_pylist()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    finite = values[values.isfinite()]
    assert (row["dtype"], row["min"], row["max"]) == (name, finite.min(), finite.max())
    assert row["l1_norm"] == pytest.approx(finite.abs().sum().item(), rel=1e-12)
    assert (row["nan_count"], row["inf_count"]) == (values.isnan().sum(), values.isinf().sum())


def test_packed_values_and_other_layouts_are_noted(tmp_path):
    put(tmp_path / ROUND / "0_Op/before/intensor0.bin", bin_file(b"\x21\x43", 29, "4"))
    put(tmp_path / ROUND / "0_Op/before/intensor1.bin", bin_file(format=29))

    run = opscope.load_run(tmp_path)
    assert columns(run, "note") == [
        ("the bytes of int4 [4]",),
        ("in ATB's format 29, which may not be row-major",),
    ]
    assert run.tensor("0_Op", role="input").tolist() == [0x21, 0x43]


STATISTICS = HEADER + (
    "0_1,0,A/B,B,2_0,output,0,bf16,nd,3x8,1.234,-2.500000,0.125000,7.000000,N/A\n"
    "0_1,0,A,A,2,input,0,float,nd,8,3.000000,-inf,-inf,inf,N/A\n"
    "0_1,0,A,A,2,input,1,bool,nd,,N/A,N/A,N/A,N/A,N/A\n"
    "0_1,0,A,A,2,output,0,float,nd,8,3.000000,1.000000,-nan,-nan,N/A\n"
)


@pytest.mark.parametrize(
    "content",
    [
        STATISTICS,
        "\ufeff" + STATISTICS.replace("\n", "\r\n").replace("-inf", "#NAME?"),
        STATISTICS.replace(",", ";").replace(".", ","),
        ("My dump\n\n" + STATISTICS.replace(",", "\t").replace("Op Id", " OP ID")).encode("utf-16"),
    ],
    ids=["plain", "spreadsheet", "decimal commas", "utf-16"],
)
def test_a_dump_of_statistics_alone(tmp_path, content):
    put(tmp_path / ROUND / "statistic.csv", content)

    run = opscope.load_run(tmp_path)
    assert columns(run, "path", "dtype", "shape", "max", "min", "nan_count", "inf_count") == [
        ("2_A", "float32", [8], 3, None, 0, 1),
        ("2_A", "bool", [], None, None, None, None),
        ("2_A.0_B", "bfloat16", [3, 8], 1.234, -2.5, 0, 0),
        ("2_A", "float32", [8], 3, 1, 1, 0),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3x8", "3 by 8", 'statistic.csv:2: "Shape" is "3 by 8"; write 36x128'),
        ("A/B,B", "B,B", 'statistic.csv:2: Op Name "B" and Op Id "2_0" differ in depth'),
        ("7.000000", "big", 'statistic.csv:2: "Norm" is "big"; write a number or N/A'),
        (",-nan,N/A\n", "", "statistic.csv:5: .* has 13 cells"),
    ],
)
def test_a_damaged_csv_names_its_line(tmp_path, old, new, message):
    put(tmp_path / ROUND / "statistic.csv", STATISTICS.replace(old, new))
    with pytest.raises(opscope.InputError, match=message):
        opscope.load_run(tmp_path).table("tensors")

    put(tmp_path / ROUND / "2_A/after/outtensor0.bin", bin_file())
    run = opscope.load_run(tmp_path)
    assert run.tensor("2_A").tolist() == [1, 2]
    assert run.notices[0].endswith("(the .bin files were read without it)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "missing"),
        (b"", 'has no header that ends in "$End=1"'),
        (bin_file()[:-3], "is cut short, with 5 of its 8 bytes"),
        (bin_file(dims="999999999999,999999999999"), "has 8 bytes, which is not float32"),
        (bin_file(dims="-2"), 'has "dims=-2" in its header'),
        (bin_file().replace(b"dtype", b"\xff"), 'has no "dtype" in its header'),
        (stub("0_intensor0.bin", dims="3"), "has 8 bytes, which is not float32 [3]"),
        (stub("0_outtensor0.bin"), 'refers to "0_outtensor0.bin", which no file of its layer'),
        (stub("../../../../../../outside.bin"), "which no file of its layer holds"),
    ],
)
def test_a_damaged_file_spares_the_rest_and_says_what_is_wrong(tmp_path, content, message):
    put(tmp_path / "outside.bin", bin_file())
    row = f"0_1,0,Op,Op,0,output,0,float,nd,2,2,1,1.5,2.2,{tmp_path}/outside.bin\n"
    put(tmp_path / ROUND / "statistic.csv", HEADER + row)
    put(tmp_path / ROUND / "0_Op/before/intensor0.bin", bin_file())
    if content is not None:
        put(tmp_path / ROUND / "0_Op/after/outtensor0.bin", content)

    run = opscope.load_run(tmp_path)
    assert columns(run, "l2_norm") == [(math.sqrt(5),), (2.2,)]
    (notice,) = run.notices
    assert "0_Op/after/outtensor0.bin: " in notice
    assert message in notice
    with pytest.raises(opscope.InputError) as raised:
        run.tensor("0_Op")
    assert str(raised.value) == notice


def test_links_and_special_files_are_not_opened(tmp_path):
    put(tmp_path / "outside/after/outtensor0.bin", bin_file())
    folder = tmp_path / "dump" / ROUND
    put(folder / "0_Op/before/intensor0.bin", bin_file())
    put(folder / "0_Op/op_param.json", "[" * 100_000)
    (folder / "0_Op/before/intensor1.bin").symlink_to(tmp_path / "outside/after/outtensor0.bin")
    (folder / "1_Op").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "statistic.csv")

    run = opscope.load_run(tmp_path / "dump")
    assert columns(run, "path", "index") == [("0_Op", 0)]
    assert len(run.notices) == 4


def test_a_round_in_several_folders_comes_back_in_order(out):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.fc = torch.nn.Tanh(), torch.nn.Linear(2, 2)

        def forward(self, x):
            return self.act(self.fc(self.act(x)))

    model = torch.nn.Sequential(Twice(), Twice())
    with opscope.dump(model, out, format="atb", depth="kernel"):
        model(model(torch.ones(2)))
    for table, columns in {"ops": ["round", "op"], "tensors": ["op", "role", "index"]}.items():
        tree, run = (opscope.load_run(each).table(table) for each in (out / "atb_dump_data", out))
        expected = [row for row in run.to_pylist() if row["path"]]
        assert tree.select(columns).to_pylist() == [{c: r[c] for c in columns} for r in expected]
