"""msProbe's PyTorch dumps, written here by hand in the form that version 26.2 gives them."""

import json
import math
import subprocess
import sys

import pytest
import torch
from models import column, rows

import opscope
from opscope.api.runs import open_store

ACT, FC, BLOCK = "Module.h.0.act.Tanh", "Module.h.0.fc.Linear", "Module.h.0.Block"


def tensor(*shape, **fields):
    described = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": shape}
    return described | {"Max": 2, "Min": -1, "Mean": 0.5, "Norm": 3, "requires_grad": True} | fields


def forward(*args, output=None, parameters=None, **kwargs):
    given = {"input_args": args, "input_kwargs": kwargs, "output": [output or tensor(2)]}
    return given | {"parameters": parameters or {}}


BACKWARD = {"input": [tensor(2)], "output": [tensor(2)]}
DATA = {
    f"{ACT}.forward.0": forward(tensor(2)),
    "Torch.addmm.0.forward": forward(tensor(2), {"type": "float", "value": math.inf}),
    f"{FC}.forward.0": forward(tensor(2), parameters={"weight": tensor(2, 2), "bias": tensor(2)}),
    f"{ACT}.forward.1": forward(tensor(2)),
    f"{BLOCK}.forward.0": forward(
        tensor(2, requires_grad=False),
        tensor(2),
        rope=[tensor(5), tensor(5)],
        eps={"type": "float", "value": 1e-5},
        output={"hidden": tensor(2)},
    ),
    "Torch.addmm.1.forward": forward(tensor(2)),
    f"{ACT}.backward.1": BACKWARD,
    f"{FC}.parameters_grad.0": {"bias": [tensor(2)], "weight": [tensor(2, 2)]},
    f"{FC}.backward.0": BACKWARD,
    f"{ACT}.backward.0": BACKWARD,
    f"{BLOCK}.backward.0": {"input": [tensor(2)], "output": [None, tensor(2)]},
}
CONSTRUCT = {
    f"{BLOCK}.forward.0": None,
    f"{ACT}.forward.0": f"{BLOCK}.forward.0",
    f"{FC}.forward.0": [f"{BLOCK}.forward.0", 0],
    "Torch.addmm.0.forward": f"{FC}.forward.0",
    f"{ACT}.forward.1": f"{BLOCK}.forward.0",
    "Torch.addmm.1.forward": None,
}
FRAMES = [
    "File /lib/site-packages/torch/nn/modules/module.py, line 1811, in inner, \n hook()",
    "File /src/model.py, line 15, in forward, \n x = self.fc(x)",
]


def write(root, data=DATA, construct=CONSTRUCT, where="step0/proc77"):
    folder = root / where
    folder.mkdir(parents=True)
    dump = {"task": "statistics", "level": "mix", "framework": "pytorch", "data": data}
    (folder / "dump.json").write_text(json.dumps(dump, indent=1))
    (folder / "stack.json").write_text(json.dumps({"0": [[f"{FC}.forward.0"], FRAMES]}))
    if construct:
        (folder / "construct.json").write_text(json.dumps(construct))
    return folder / "dump.json"


def events(folder, **wanted):
    return [
        (row["kernel"] or row["path"], row["call"], row["role"], row["index"], row["name"])
        for row in rows(folder, **wanted)
    ]


def test_rows_come_in_the_order_of_events(tmp_path):
    write(tmp_path)
    assert [event[:4] for event in events(tmp_path, phase="forward")] == [
        *(("h.0", 0, "input", index) for index in range(4)),
        ("h.0.act", 0, "input", 0),
        ("h.0.act", 0, "output", 0),
        ("h.0.fc", 0, "input", 0),
        ("Torch.addmm", 0, "input", 0),
        ("Torch.addmm", 0, "output", 0),
        ("h.0.fc", 0, "parameter", 0),
        ("h.0.fc", 0, "parameter", 1),
        ("h.0.fc", 0, "output", 0),
        ("h.0.act", 1, "input", 0),
        ("h.0.act", 1, "output", 0),
        ("h.0", 0, "output", 0),
        ("Torch.addmm", 0, "input", 0),
        ("Torch.addmm", 0, "output", 0),
    ]
    arguments = column(tmp_path, "argument", "tensors", path="h.0", phase="forward")
    assert arguments == [None, None, "rope.0", "rope.1", "hidden"]


def test_ops_and_the_model_tree(tmp_path):
    write(tmp_path)
    block, _, fc, addmm, _, outside = rows(tmp_path, "ops", phase="forward")
    assert (addmm["path"], addmm["parent"], fc["parent"]) == ("h.0.fc", fc["op"], block["op"])
    assert (outside["path"], outside["parent"]) == ("", None)
    assert (fc["type"], fc["source"]) == ("Linear", "/src/model.py:15")
    assert (block["arguments"], addmm["arguments"]) == ('{"eps":1e-05}', '{"1":"inf"}')
    manifest = opscope.load_run(tmp_path).manifest
    assert (manifest["source_format"], manifest.get("checksum")) == ("msprobe", None)
    assert [(unit["path"], unit["type"], unit["level"]) for unit in manifest["model"]] == [
        ("", "", "container"),
        ("h", "", "container"),
        ("h.0", "Block", "layer"),
        ("h.0.act", "Tanh", "module"),
        ("h.0.fc", "Linear", "module"),
    ]


def test_gradients_take_their_forward_tensors_indices(tmp_path):
    write(tmp_path)
    assert events(tmp_path, phase="backward", path="h.0")[-1] == ("h.0", 0, "output", 1, None)
    gradients = events(tmp_path, role="parameter_grad")
    assert [event[3:] for event in gradients] == [(1, "bias"), (0, "weight")]
    acts = rows(tmp_path, "ops", phase="backward", path="h.0.act")
    assert [(op["call"], op["execution"]) for op in acts] == [(0, 1), (1, 0)]


def test_any_level_of_the_dump_opens(tmp_path):
    files = [write(tmp_path, where=f"step{s}/rank{r}") for s in (2, 10) for r in (0, 3)]
    for path, expected in {
        tmp_path: [(0, 2), (0, 10), (3, 2), (3, 10)],
        tmp_path / "step10": [(0, 10), (3, 10)],
        files[1].parent: [(3, 2)],
        files[1]: [(3, 2)],
    }.items():
        assert [(row["rank"], row["round"]) for row in rows(path, "rounds")] == expected
    numbers = column(tmp_path, "op", rank=3)
    assert numbers == sorted(set(numbers))
    rounds = open_store(tmp_path).table("tensors", ["round"])["round"].to_pylist()
    assert rounds == column(tmp_path, "round", "tensors")


def test_sorted_keys_are_noticed(tmp_path):
    file = write(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    assert "its keys have been reordered" in opscope.load_run(file).notices[0]


def test_modules_nest_without_construct(tmp_path):
    write(tmp_path, construct=None)
    block, *inside = rows(tmp_path, "ops", phase="forward", kernel=None)
    assert [op["parent"] for op in inside] == [block["op"]] * 3
    assert "listed under the root" in opscope.load_run(tmp_path).notices[0]


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["module.a.A", "module.Net"], ["", "a"]),
        (["_orig_mod.a._checkpoint_wrapped_module.A", "_orig_mod.a.CheckpointWrapper"], ["a"]),
        (["0.module.a.A", "0.module.b.B"], ["a", "b"]),
        (["0.a.A", "0.Block"], ["0", "0.a"]),
    ],
)
def test_wrappers_are_stripped(tmp_path, names, paths):
    data = {f"Module.{name}.forward.0": forward(tensor(2)) for name in names}
    write(tmp_path, data, dict.fromkeys(data))
    assert sorted(column(tmp_path, "path")) == paths


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"max": 2, "l2_norm": 3, "nan_count": 0, "inf_count": 0, "sketch": None}),
        (dict.fromkeys(["Max", "Min", "Norm"], math.nan), {"max": None, "nan_count": 1}),
        ({"Min": -math.inf, "Norm": math.inf}, {"max": 2, "min": None, "neg_inf_count": 1}),
        ({"Norm": math.inf}, {"l2_norm": None, "inf_count": 0}),  # Only the sum overflowed.
        ({"Max": True, "Min": False, "Norm": None}, {"max": 1, "min": 0, "l2_norm": None}),
        ({"shape": [], "Norm": -3}, {"l2_norm": 3}),
        ({"Max": None}, {"max": None, "nan_count": None}),
        ({"md5": "000000ff"}, {"checksum": 255}),
        (
            {"device_mesh": [0, 1, 2], "placements": [{"Shard": {"dim": 0}}]},
            {"note": "shard of [6]: Shard(dim=0)"},
        ),
    ],
)
def test_statistics(tmp_path, given, expected):
    write(tmp_path, {f"{FC}.forward.0": forward(output=tensor(2) | given)})
    (row,) = rows(tmp_path)
    assert {name: row[name] for name in expected} == expected
    assert ("checksum" in opscope.load_run(tmp_path).manifest) == ("md5" in given)


class Pickled:
    pass


def test_payloads_are_plain_tensors_inside_the_dump(tmp_path):
    names = ["good.pt", "object.pt", "other.pt", "../outside.pt"]
    inputs = [tensor(2, 3, dtype="torch.bfloat16", data_name=name) for name in names]
    folder = write(tmp_path, {f"{FC}.forward.0": forward(*inputs)}).with_name("dump_tensor_data")
    folder.mkdir()
    values = torch.arange(6).bfloat16().view(3, 2).t()
    for name, content in zip(names, [values, Pickled(), values[0], values], strict=True):
        torch.save(content, folder / name)

    run = opscope.load_run(tmp_path)
    assert torch.equal(run.tensor("h.0.fc", "input"), values)
    for index, message in enumerate(
        ["more than a plain tensor", r"holds bfloat16 \[3\]", "not stored"]
    ):
        with pytest.raises(opscope.InputError, match=message):
            run.tensor("h.0.fc", "input", index + 1)
    assert '"../outside.pt" is missing' in run.notices[0]


def test_a_cut_dump_gives_its_whole_entries(tmp_path):
    file = write(tmp_path)
    assert open_store(file).is_whole()
    text = file.read_text()
    file.write_text(text[: text.index(f"{ACT}.forward.1") + 100])

    assert column(file, "type") == ["Tanh", "Linear", "Torch.addmm"]
    assert "cut off, or not JSON from here on; the 3 ops before" in open_store(file).notices()[0]
    assert not open_store(file).is_whole()

    file.write_text("")
    write(tmp_path, where="step1/proc77")
    assert column(tmp_path, "round", "rounds") == [1]
    assert "before its first entry ends" in open_store(tmp_path).notices()[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "not a JSON object"),
        ({"model_type": "gpt2"}, 'has no "data" object'),
        ({"data": {}}, "no op was dumped"),
        ({"data": {"a": 1}}, '"a" is no op'),
        ({"data": {"Torch.a.0.forward": forward(tensor(-1))}}, r'has the "shape" \[-1\]'),
        ({"framework": "mindspore", "data": DATA}, "give a dump of a PyTorch model"),
    ],
)
def test_refusals(tmp_path, content, message):
    (tmp_path / "dump.json").write_text(json.dumps(content))
    with pytest.raises(opscope.InputError, match=message):
        opscope.load_run(tmp_path)


def test_reading_does_not_import_torch(tmp_path):
    code = (
        "import opscope, sys; opscope.load_run(sys.argv[1]).table('tensors'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, write(tmp_path)], text=True)
    assert "torch" not in modules.split()
