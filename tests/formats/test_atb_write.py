import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from formats.atb_trees import (
    TOKENS,
    Net,
    Sink,
    csv_rows,
    dump,
    dump_with_config,
    files_in,
    header_of,
    round_folder,
    tensor_in,
)
from torch import nn

import opscope

INF, NAN = math.inf, math.nan


def test_a_layer_has_its_inputs_then_its_weights_then_its_output(tmp_path):
    model = Net()
    folder = round_folder(dump(model, tmp_path / "run", TOKENS))

    assert folder.parent.name == f"0_{os.getpid()}"
    assert sorted(entry.name for entry in folder.iterdir()) == [
        *("0_Embedding", "1_Block", "2_Block", "3_Linear", "statistic.csv")
    ]
    block, fc = model.blocks[0], folder / "1_Block" / "1_Linear"
    normed = block.norm(model.embed(TOKENS) * 2)
    for name, expected in {
        "before/intensor0.bin": normed,
        "before/intensor1.bin": block.fc.weight,
        "before/intensor2.bin": block.fc.bias,
        "after/outtensor0.bin": block.fc(normed),
    }.items():
        assert torch.equal(tensor_in(fc / name), expected)
    assert json.loads((folder / "1_Block/0_LayerNorm/op_param.json").read_text())["eps"] == 1e-5


def test_files_are_byte_for_byte_the_originals(tmp_path, shared_data):
    original = shared_data / "atb/filter0/atb_dump_data/data/0_1/0"
    inputs = torch.tensor([[1.0, -2], [3, 4]]), torch.tensor(7.0)
    folder = round_folder(dump(Sink(), tmp_path / "run", *inputs))

    for ours, theirs in [
        ("intensor0.bin", "0_Layer/before/intensor0.bin"),
        ("intensor1.bin", "1_Edge/before/intensor4.bin"),
    ]:
        assert (folder / "0_Sink/before" / ours).read_bytes() == (original / theirs).read_bytes()
    header, row, _ = (folder / "statistic.csv").read_text().splitlines()
    assert header == (original / "statistic.csv").read_text().splitlines()[0]
    assert row == (
        f"0_{os.getpid()},0,Sink,Sink,0,input,0,float,nd,2x2,4.0,-2.0,1.5,{math.sqrt(30)},"
        f"{folder}/0_Sink/before/intensor0.bin"
    )


def test_statistics_keep_full_precision_and_let_inf_and_nan_take_part(tmp_path):
    cases = [
        (torch.tensor([1e-8], dtype=torch.float64), "double 1e-08 1e-08 1e-08 1e-08"),
        (torch.tensor([1, -INF, 3]), "float 3.0 -inf -inf inf"),
        (torch.tensor([1, INF, 3]), "float inf 1.0 inf inf"),
        (torch.tensor([-INF, INF]), "float inf -inf nan inf"),
        (torch.tensor([-INF, -INF]), "float -inf -inf -inf inf"),
        (torch.tensor([1, NAN, 3]).bfloat16(), "bf16 3.0 1.0 nan nan"),
        (torch.tensor([NAN]), "float nan nan nan nan"),
        (torch.tensor([3, -4]), "int64 3 -4 -0.5 5.0"),
        (torch.tensor([True, False]), "bool 1 0 0.5 1.0"),
        (torch.tensor([3 + 4j]), "complex64 N/A N/A N/A 5.0"),
        (torch.empty(2, device="meta"), "float N/A N/A N/A N/A"),
    ]
    out = dump(Sink(), tmp_path / "run", *(tensor for tensor, _ in cases), torch.empty(0, 3))

    columns = ("Dtype", "Max", "Min", "Mean", "Norm")
    found = [" ".join(row[column] for column in columns) for row in csv_rows(round_folder(out))]
    assert found == [expected for _, expected in cases]


def test_the_task_decides_between_files_and_statistics(tmp_path):
    tensors = round_folder(dump(Net(), tmp_path / "tensor", TOKENS, task="tensor"))
    for row in csv_rows(tensors):
        assert {row["Max"], row["Min"], row["Mean"], row["Norm"]} == {"N/A"}
        assert Path(row["Tensor Path"]).is_file()

    statistics = round_folder(dump(Net(), tmp_path / "statistics", TOKENS, task="statistics"))
    assert {row["Tensor Path"] for row in csv_rows(statistics)} == {"N/A"}
    assert not list(statistics.rglob("*.bin"))


@pytest.mark.parametrize("level", [0, 1, 2])
def test_filter_levels(tmp_path, level):
    folder = dump_with_config(tmp_path / "run", ids="1", save_child=True, filter_level=level)

    stubs = {
        name: header_of(folder / name).get("data")
        for name in files_in(folder)
        if name.endswith(".bin")
    }
    of_modules = {name: to for name, to in stubs.items() if to and "Kernel" not in name}
    repeats = {
        "1_Block/0_LayerNorm/before/intensor0.bin": "1_intensor0.bin",
        "1_Block/1_Linear/before/intensor0.bin": "1_0_outtensor0.bin",
    }
    assert of_modules == (repeats if level else {})
    of_kernels = {name: to for name, to in stubs.items() if "Kernel" in name}
    assert "1_Block/2_AddKernel/after/outtensor0.bin" in of_kernels
    for name, to in of_kernels.items():
        assert to == (Path(name).name if level == 2 else None)
    assert len(csv_rows(folder)) == len(stubs)


def test_an_op_dumped_without_its_layer_has_the_layers_folder_and_no_stubs(tmp_path):
    folder = dump_with_config(tmp_path / "run", ids="2_1", save_child=True, filter_level=1)

    first = csv_rows(folder)[0]
    assert (first["Op Name"], first["Op Type"], first["Op Id"]) == ("Block/Linear", "Linear", "2_1")
    assert [entry.name for entry in (folder / "2_Block").iterdir()] == ["1_Linear"]
    assert not any("data" in header_of(file) for file in folder.rglob("*.bin"))


def test_an_unchanged_weight_is_linked_and_a_changed_one_is_not(tmp_path):
    model, out = Net(), tmp_path / "run"
    with torch.no_grad(), opscope.dump(model, out, task="tensor", depth="kernel", format="atb"):
        model(TOKENS)
        model(TOKENS)
        model.head.weight.add_(1)
        model(TOKENS)

    for name in ("3_Linear/before/intensor1.bin", "3_Linear/0_TKernel/after/outtensor0.bin"):
        first, second, third = (round_folder(out, n) / name for n in range(3))
        assert first.samefile(second)
        assert torch.equal(tensor_in(third), tensor_in(first) + 1)
    assert torch.equal(tensor_in(third), model.head.weight.T)


def test_a_weight_is_written_again_once_its_earlier_file_is_gone(tmp_path):
    model, out, name = Net(), tmp_path / "run", "3_Linear/before/intensor1.bin"
    with torch.no_grad(), opscope.dump(model, out, task="tensor", format="atb"):
        model(TOKENS)
        (round_folder(out) / name).unlink()
        model(TOKENS)
    assert torch.equal(tensor_in(round_folder(out, 1) / name), model.head.weight)


def test_a_module_called_twice_has_two_executions(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act = nn.Identity(), nn.ReLU()

        def forward(self, x):
            return self.act(self.act(self.first(x)) - 1)

    out = dump(Twice(), tmp_path / "run", torch.tensor([3.0]))
    outputs = [tensor_in(round_folder(out, n) / "1_ReLU/after/outtensor0.bin") for n in (0, 1)]
    assert [output.item() for output in outputs] == [3, 2]


def test_kernels_above_the_layers_never_share_a_folder(tmp_path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.last = Net(), nn.Identity()

        def forward(self, x):
            return self.last(x * 3)

    model, out = Outer(), tmp_path / "run"
    with torch.no_grad(), opscope.dump(model, out, task="all", depth="kernel", format="atb"):
        model(torch.ones(1))
        model.inner(TOKENS)

    kernels = sorted(entry.name for entry in round_folder(out).glob("*Kernel*"))
    assert kernels == ["5_MulKernel", "5_MulKernel.2"]


def test_info_joins_ops_by_their_tensors_with_prefill_and_decode_apart(tmp_path):
    model, out = Net(), tmp_path / "run"
    with torch.no_grad(), opscope.dump(model, out, format="atb"):
        model(TOKENS)
        model(TOKENS[:, :1], past=torch.ones(1, 3))

    info, process = out / "atb_dump_data" / "info", round_folder(out).parent.name
    assert files_in(info / "layer" / process) == [
        *("Block_1.json", "Block_2.json", "Embedding_0.json", "Linear_3.json")
    ]
    assert files_in(info / "model" / process) == ["Net_Decoder.json", "Net_Prefill.json"]
    block = json.loads((info / "layer" / process / "Block_1.json").read_text())
    norm, fc = block["nodes"]
    assert (block["opName"], block["opType"], fc["opName"]) == ("Block_1", "Block", "Linear_1_1")
    assert norm["inTensors"][0] == block["inTensors"][0] == "Block_1_input_0"
    assert fc["inTensors"][0] == norm["outTensors"][0]
    assert fc["inTensors"][0] in block["internalTensors"]

    graph = json.loads((info / "model" / process / "Net_Prefill.json").read_text())
    _, first, second, head = graph["nodes"]
    assert second["inTensors"] == first["outTensors"]
    assert head["outTensors"] == graph["outTensors"] == ["Net_Prefill_output_0"]


def test_names_steer_no_file_and_break_no_row(tmp_path):
    names = ["../../up", '=1+1,"x"\n;', "atb_dump_data", "é" * 300, ""]
    model = nn.Sequential(*(type(name, (nn.Identity,), {})() for name in names))
    out = dump(model, tmp_path / "a, b" / "run", torch.ones(2))

    assert [entry.name for entry in (tmp_path / "a, b").iterdir()] == ["run"]
    rows = csv_rows(round_folder(out))
    assert [row["Op Name"] for row in rows[::2]] == [
        *(".._.._up", "_1_1__x___", "ATB_DUMP_DATA", "_" * 64, "Op")
    ]
    for row in rows:
        assert re.fullmatch(r"[\w./]+", row["Tensor Path"], re.ASCII)
        assert (out / row["Tensor Path"]).is_file()


def test_the_size_cap_counts_the_tree(tmp_path, capfd):
    model, x = nn.Linear(300, 300), torch.ones(300)
    out = dump(model, tmp_path / "run", x, max_bytes=500_000)

    assert "size cap" in capfd.readouterr().err
    assert sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) < 500_000
