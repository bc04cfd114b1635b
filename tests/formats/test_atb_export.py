import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from formats.atb_trees import TOKENS, Net, Sink, csv_rows, dump, files_in, round_folder, tensor_in
from torch import nn

import opscope
from opscope.api.runs import open_store
from opscope.formats.atb import export_atb

SAMPLE = Path(__file__).parent / "samples" / "atb-v1"


def export(run, out, force=False):
    return export_atb(open_store(run), out, force)


@pytest.fixture
def run(tmp_path):
    return dump(Net(), tmp_path / "run", TOKENS, format="opscope")


def test_an_export_is_the_tree_that_a_live_dump_writes(tmp_path):
    model, live = Net(), tmp_path / "live"
    with opscope.dump(model, live, task="all", depth="kernel", backward=True, format="atb"):
        for _ in range(2):
            model.embed(TOKENS)
            model(TOKENS).sum().backward()
    out = tmp_path / "out"
    summary = export(live, out)

    assert summary.round_folders == [round_folder(out, n) for n in range(4)]
    assert summary.tensor_count == sum(len(csv_rows(f)) for f in summary.round_folders)
    assert any("backward ops left out" in note for note in summary.notes)
    assert "4 tensors of the root and other containers left out" in "\n".join(summary.notes)
    first, second = (folder / "atb_dump_data" / "data" for folder in (live, out))
    assert files_in(first) == files_in(second)
    for name in files_in(first):
        expected = (first / name).read_bytes().replace(bytes(live), bytes(out))
        assert (second / name).read_bytes() == expected


@pytest.mark.parametrize("task", ["all", "statistics"])
def test_our_own_tree_reads_back_with_its_names_and_statistics(tmp_path, task):
    model = Net()
    source = dump(model, tmp_path / "run", TOKENS, rounds=2, task=task, depth="kernel")
    original, tree = opscope.load_run(source), opscope.load_run(source / "atb_dump_data")

    def rows(run):
        found = run.table("tensors").drop_columns(["payload", "view"]).to_pylist()
        return [row for row in found if row["path"] or row["kernel"]]

    assert rows(tree) == rows(original)
    assert tree.table("rounds").equals(original.table("rounds"))
    assert tree.manifest["model"] == original.manifest["model"]
    assert tree.notices == []
    if task == "all":
        weight = tree.tensor("blocks.1.fc", role="parameter", round=1)
        assert torch.equal(weight, model.blocks[1].fc.weight)
        assert torch.equal(tree.tensor("head", kernel="aten.t"), model.head.weight.T)


def test_a_round_whose_names_are_damaged_spares_the_others(tmp_path):
    root = dump(Net(), tmp_path / "run", TOKENS, rounds=2) / "atb_dump_data"
    (file,) = root.glob("info/opscope/*/1-tensors.arrows")
    file.write_bytes(file.read_bytes()[:-100])

    tree = opscope.load_run(root)
    assert torch.equal(tree.tensor("head"), tree.tensor("3_Linear", round=1))
    (notice,) = tree.notices
    assert "1-tensors.arrows: damaged" in notice


def test_the_sample_of_version_1_has_its_names():
    tree = opscope.load_run(SAMPLE)
    (row,) = (row for row in tree.table("tensors").to_pylist() if row["role"] == "output")
    assert (row["path"], row["min"], row["max"], tree.notices) == ("act", 0, 3, [])


def test_newer_names_are_refused(tmp_path):
    (file,) = shutil.copytree(SAMPLE, tmp_path / "tree").glob("*/info/opscope/*/process.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    with pytest.raises(opscope.InputError, match=r"format version 2.*upgrade opscope"):
        opscope.load_run(tmp_path / "tree")


def test_what_atb_cannot_hold_is_noted_and_comes_back(tmp_path):
    odd = torch.tensor([1.5, -2]).to(torch.float8_e4m3fnuz)
    run = dump(Sink(), tmp_path / "run", odd, torch.empty(0, 3), format="opscope")

    assert export(run, tmp_path / "out").notes == [
        '1 tensor written with the dtype "undefined": ATB has no float8_e4m3fnuz',
        "1 tensor with no elements left out, as ATB does",
    ]
    tree = opscope.load_run(tmp_path / "out")
    assert tree.tensor("", role="input").float().tolist() == [1.5, -2]
    assert tree.tensor("", role="input", index=1).shape == (0, 3)


def test_ranks_with_one_pid_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        dump(nn.ReLU(), tmp_path / "run", torch.tensor([rank + 5.0]), format="opscope")

    folders = export(tmp_path / "run", tmp_path / "out").round_folders
    assert [f.parent.name for f in folders] == [f"0_{os.getpid()}", f"0_{os.getpid() + 10**7}"]
    assert [tensor_in(f / "0_ReLU/after/outtensor0.bin").item() for f in folders] == [5, 6]
    assert opscope.load_run(tmp_path / "out").tensor("", rank=1).item() == 6


def test_a_round_may_commit_after_many_later_ones(tmp_path):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.ReLU(), nn.Tanh()

        def forward(self, x):
            return self.decoder(x)

    model, live, x = Late(), tmp_path / "live", torch.ones(1)
    with opscope.dump(model, live, format="atb"), ThreadPoolExecutor(1) as other:
        model.encoder(x)
        other.submit(lambda: [model(x) for _ in range(100)]).result()
        model(x)
    export(live, tmp_path / "out")

    for out in (live, tmp_path / "out"):
        assert [row["Op Name"] for row in csv_rows(round_folder(out))[::2]] == ["ReLU", "Tanh"]
        assert sum(len(csv_rows(round_folder(out, n))) for n in range(101)) == 2 * 102
        (graph,) = out.glob("atb_dump_data/info/model/*/Late_Prefill.json")
        assert [node["opType"] for node in json.loads(graph.read_text())["nodes"]] == [
            *("ReLU", "Tanh")
        ]


def test_an_original_dump_converts_with_the_row_that_it_lost(tmp_path, shared_data):
    source = shared_data / "atb" / "filter1"
    (folder,) = export(source, tmp_path / "out").round_folders

    original = round_folder(source)
    assert files_in(folder) == files_in(original)
    for name in files_in(folder):
        if name.endswith(".bin"):
            assert (folder / name).read_bytes() == (original / name).read_bytes()
    assert [row["Min"] for row in csv_rows(folder)[-4:]] == ["1.0", "-inf", "1.0", "7.0"]


def test_nothing_is_replaced_without_force(tmp_path, run):
    out = tmp_path / "out"
    stale = export(run, out).root / "stale"
    stale.touch()
    (out / "mine.txt").touch()

    with pytest.raises(opscope.InputError, match=r"already holds atb_dump_data.*--force"):
        export(run, out)
    assert stale.exists()
    export(run, out, force=True)
    assert not stale.exists()
    assert (out / "mine.txt").exists()


def test_the_source_is_never_replaced(tmp_path, run):
    out = tmp_path / "out"
    (folder,) = export(run, out).round_folders
    (tmp_path / "alias").symlink_to(out)

    for source, target in [(run, run), (out, out), (folder, out), (folder, tmp_path / "alias")]:
        with pytest.raises(opscope.InputError, match="holds the run that is being exported"):
            export(source, target, force=True)
    assert csv_rows(folder)


def test_a_failed_export_leaves_no_tree(tmp_path, run):
    (tmp_path / "file").touch()
    with pytest.raises(opscope.InputError, match="cannot write the tree here"):
        export(run, tmp_path / "file")

    shutil.rmtree(run / "payloads")
    with pytest.raises(opscope.InputError, match="missing or damaged"):
        export(run, tmp_path / "out")
    assert not (tmp_path / "out" / "atb_dump_data").exists()


def test_a_run_with_nothing_for_the_tree_is_refused(tmp_path):
    run = dump(Net(), tmp_path / "run", TOKENS, only=".", format="opscope")
    with pytest.raises(opscope.InputError, match="no layer"):
        export(run, tmp_path / "out")

    run = dump(Sink(), tmp_path / "bare", format="opscope")
    with pytest.raises(opscope.InputError, match="no tensors that ATB can hold"):
        export(run, tmp_path / "out")


def test_the_command_line_keeps_two_models_apart(tmp_path, cli):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "class Teacher(torch.nn.Sequential): pass\n"
        "for model in (torch.nn.Sequential, Teacher):\n"
        "    model(torch.nn.Linear(2, 2), torch.nn.ReLU())(torch.ones(2))\n"
    )
    cli("dump", "--format", "atb", "-o", "run", "script.py")
    answer = json.loads(cli("export", "run", "--format", "atb", "-o", "out", "--json").stdout)

    rows = csv_rows(tmp_path / answer["round_folders"][0])
    assert rows == csv_rows(round_folder(tmp_path / "run"))
    assert {(row["Op Id"], row["Op Name"]) for row in rows} == {
        *(("0", "Linear"), ("1", "ReLU"), ("0", "Teacher.Linear"), ("1", "Teacher.ReLU"))
    }
