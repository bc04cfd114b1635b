import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from faults import IDS, assert_fault, assert_rounding, batch_for, lively, recorded, scaled, twin
from models import TOKENS, toy
from safetensors.torch import save_file
from torch import nn

import opscope
from opscope.values.diff import search

TENSORS = {"task": "tensor"}
KERNELS = {"task": "tensor", "depth": "kernel"}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def runs(tmp_path):
    """Record two models alike, each time in new folders."""
    names = (tmp_path / f"run{n}" for n in range(100))

    def record(reference, candidate, settings=None, **inputs):
        inputs = inputs or (
            {"tokens": TOKENS} if hasattr(reference, "blocks") else {"input_ids": IDS}
        )
        return [
            recorded(next(names), m, settings=settings, **inputs) for m in (reference, candidate)
        ]

    return record


@pytest.mark.parametrize("settings", [None, {"depth": "kernel"}, {"depth": "layer"}, TENSORS])
def test_without_a_rerun(runs, settings):
    model = lively("llama", attn_implementation="sdpa")
    assert opscope.diff(*runs(model, twin(model), settings)).verdict == "identical"
    eager = lively("llama", attn_implementation="eager")
    assert opscope.diff(*runs(model, eager, settings)).verdict == "rounding"
    found = opscope.diff(*runs(model, scaled(eager, "model.layers.1", 1.02), settings))
    assert_fault(found, "model.layers.1")
    assert found.finding.error == pytest.approx(0.02, rel=0.4)


def test_statistics_cannot_settle_a_small_fault_under_bf16(runs):
    model = lively("llama")
    found = opscope.diff(*runs(model, scaled(twin(model, torch.bfloat16), UP, 1.05)))
    assert (found.verdict, found.culprit, found.finding.path) == ("differs", None, UP)
    assert "opscope.compare" in str(found)


def test_statistics_see_a_permutation_a_parameter_and_an_argument(runs):
    model = toy()
    candidate = twin(model, torch.bfloat16)
    candidate.blocks[1].up.register_forward_hook(lambda module, x, y: y.flip(-1))
    assert_fault(opscope.diff(*runs(model, candidate)), "blocks.1.up")
    candidate.blocks[1].norm.eps = 0.1
    assert_fault(opscope.diff(*runs(model, candidate)), "blocks.1.norm", "eps")
    candidate.blocks[0].down.weight.data *= 1.02
    assert_fault(opscope.diff(*runs(model, candidate)), "blocks.0.down", "weight")


def test_the_metrics_are_msprobes(runs):
    model = toy()
    folders = runs(model, twin(model, torch.bfloat16), TENSORS)
    rows = opscope.diff(*folders).rows
    (row,) = (r for r in rows if (r.path, r.tensor) == ("head", "output 0"))
    golden, target = (opscope.load_run(f).tensor("head").double().flatten() for f in folders)
    relative = ((target - golden) / golden).abs()
    assert row.cosine == pytest.approx(
        float(torch.cosine_similarity(golden, target, dim=0)), abs=1e-12
    )
    assert row.euclidean_distance == pytest.approx(float(torch.dist(golden, target)))
    assert row.max_absolute_error == pytest.approx(float((target - golden).abs().max()))
    assert row.max_relative_error == pytest.approx(float(relative.max()))
    assert row.within_0_001 == pytest.approx(float((relative < 0.001).double().mean()))
    assert row.within_0_005 == pytest.approx(float((relative < 0.005).double().mean()))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("rerun", ["model", "kernels"])
def test_a_rerun_settles_it(runs, family, rerun):
    model, batch = lively(family), batch_for(family)
    settings, options = (TENSORS, {"replay": model}) if rerun == "model" else (KERNELS, {})
    candidate = twin(model, torch.bfloat16)
    assert opscope.diff(*runs(model, candidate, settings, **batch), **options).verdict == "rounding"
    leaf = [
        path for path, module in model.named_modules() if path.endswith(("c_fc", "up_proj", "wi"))
    ][-1]
    found = opscope.diff(*runs(model, scaled(candidate, leaf, 1.02), settings, **batch), **options)
    assert_fault(found, leaf)
    assert found.finding.own_error == pytest.approx(0.02, abs=0.003)
    parent = leaf.rsplit(".", 2)[0]
    found = opscope.diff(
        *runs(model, scaled(twin(model, torch.bfloat16), parent), settings, **batch), **options
    )
    assert_fault(found, parent)


def test_stored_kernels_follow_fused_attention_and_writes_in_place(runs):
    model = lively("llama", attn_implementation="sdpa")
    eager = lively("llama", attn_implementation="eager").bfloat16()
    assert opscope.diff(*runs(model, eager, KERNELS)).verdict == "rounding"
    assert opscope.diff(*runs(eager, model, KERNELS)).verdict == "rounding"
    eager.model.layers[0].self_attn.scaling *= 1.5
    assert_fault(opscope.diff(*runs(model, eager, KERNELS)), "model.layers.0.self_attn")
    model = toy()
    assert opscope.diff(*runs(model, twin(model, torch.bfloat16), KERNELS)).verdict == "rounding"


def test_kernels_that_were_recorded_alone_are_judged_alone(runs):
    model, settings = toy(width=32), {"task": "tensor", "only": "*/aten.addmm"}
    candidate = twin(model, torch.bfloat16)
    assert opscope.diff(*runs(model, candidate, settings)).verdict == "rounding"
    candidate.blocks[1].up.bias.data += 1
    found = opscope.diff(*runs(model, candidate, settings))
    assert_fault(found, "blocks.1.up", "inputs already differ")
    assert found.finding.name == "blocks.1.up/aten.addmm"


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("rerun", ["model", "kernels"])
def test_stored_generations(tmp_path, family, rerun):
    model = lively(family)
    for name, each in (("a", model), ("b", twin(model, torch.bfloat16))):
        with opscope.dump(each, tmp_path / name, **(TENSORS if rerun == "model" else KERNELS)):
            each.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3)
    found = opscope.diff(tmp_path / "a", tmp_path / "b", replay=model if rerun == "model" else None)
    assert (found.verdict, found.notices) == ("rounding", []), found
    assert any(row.round == 2 and row.own_error for row in found.rows)


def train(model, folder, settings, spoil_at=None, rate=0.1):
    optimiser = torch.optim.SGD(model.parameters(), lr=rate)
    with opscope.dump(model, folder, backward=True, **settings):
        for step in range(3):
            if step == spoil_at:
                scaled(model, "blocks.1.down")
            nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten()).backward()
            optimiser.step()
            optimiser.zero_grad()
    return folder


@pytest.mark.parametrize("rerun", ["model", "kernels"])
def test_stored_training(tmp_path, rerun):
    settings, replay = (TENSORS, toy()) if rerun == "model" else (KERNELS, None)
    reference = train(toy(), tmp_path / "a", settings)
    clean = train(toy().bfloat16(), tmp_path / "b", settings)
    assert opscope.diff(reference, clean, replay=replay).verdict == "rounding"
    spoilt = train(toy().bfloat16(), tmp_path / "c", settings, spoil_at=2)
    found = opscope.diff(reference, spoilt, replay=replay)
    assert_fault(found, "blocks.1.down")
    assert found.finding.name == "blocks.1.down@forward@round=2"


def test_one_recorded_layer_is_replayed_alone(runs):
    model, settings = lively("llama"), {"task": "tensor", "only": "in:model.layers.1"}
    candidate = twin(model, torch.bfloat16)
    assert_rounding(opscope.diff(*runs(model, candidate, settings), replay=model))
    assert_fault(opscope.diff(*runs(model, scaled(candidate, UP), settings), replay=model), UP)


def test_the_wrong_model_is_not_replayed(runs):
    model, other = toy(), toy()
    other.head.weight.data *= 2
    with pytest.raises(
        opscope.InputError, match=r'"head\.weight".*give the model that the first run'
    ):
        opscope.diff(*runs(model, twin(model, torch.bfloat16), TENSORS), replay=other)


def port_of(model, names):
    saved = {}
    for path, name in names.items():
        model.get_submodule(path).register_forward_hook(
            lambda module, x, y, name=name: saved.update({name: y[0].detach().clone()})
        )
    with torch.no_grad():
        saved["logits"] = model(IDS[:1]).logits[0].clone()
    return saved


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_ports_named_tensors(tmp_path, suffix):
    def saved(candidate):
        tensors = port_of(candidate, {f"model.layers.{n}": f"blk.{n}.out" for n in range(2)})
        file = tmp_path / f"port{suffix}"
        if suffix == ".npz":
            np.savez(file, **{name: tensor.float().numpy() for name, tensor in tensors.items()})
        else:
            save_file(tensors, file)
        return file

    model = lively("llama")
    reference = recorded(tmp_path / "a", model, IDS[:1], settings=TENSORS)
    options = {"names": {"model.layers.*": "blk.*.out"}}
    found = opscope.diff(reference, saved(twin(model)), **options)
    assert found.verdict == "identical"
    assert len(found.rows) == 3
    found = opscope.diff(reference, saved(scaled(twin(model), UP, 2)), **options)
    assert_fault(found, "model.layers.1")
    assert "inputs were not compared" not in (found.cause or "")  # They are layer 0's output.

    options |= {"replay": model}
    coarse = twin(model, torch.bfloat16)
    assert (
        opscope.diff(reference, saved(twin(coarse, torch.bfloat16)), **options).verdict
        == "rounding"
    )
    assert_fault(
        opscope.diff(reference, saved(scaled(coarse, "model.layers.1", 1.1)), **options),
        "model.layers.1",
    )


def test_the_command_that_settles_a_port_keeps_the_options(cli, tmp_path):
    model = lively("llama")
    model.save_pretrained(tmp_path / "model")
    np.savez(tmp_path / "tokens.npz", input_ids=IDS[:1].numpy())
    cli("dump", "--model", "model", "--data", "tokens.npz", "--task", "tensor", "-o", "a")
    names = {f"model.layers.{n}": f"blk.{n}.out" for n in range(2)}
    tensors = port_of(scaled(twin(model), UP, 1.0005), names)
    np.savez(tmp_path / "port.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})
    options = ["--names", "model.layers.*=blk.*.out", "--ignore", "model.layers.0"]
    answer = json.loads(cli("diff", "a", "port.npz", *options, "--json", code=1).stdout)
    command = shlex.split(answer["settle_with"])[1:]
    assert command[3:7] == options
    assert json.loads(cli(*command, "--json", code=1).stdout)["culprit"] == "model.layers.1"


def settling_command(cli, tmp_path, task="statistics", **manifest):
    """Of a diff in bf16 that statistics cannot decide, had the runs been started so."""
    model = lively("llama")
    for name, each in (("a", model), ("b", scaled(twin(model, torch.bfloat16), UP))):
        recorded(tmp_path / name, each, IDS, settings={"task": task})
        file = tmp_path / name / "manifest.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | manifest))
    return json.loads(cli("diff", "a", "b", "--json", code=1).stdout)["settle_with"]


def test_inspections_are_settled_by_dumps_of_their_target_alone(cli, tmp_path):
    typed = ["opscope", "inspect", "--limit", "3", "--tp", "2", "run.py", "a\tb"]
    origin = {"title": "run.py", "target": typed[-2:]}
    line = settling_command(cli, tmp_path, kind="inspect", command=typed, inspection=origin)
    assert line.startswith(
        "opscope dump --task tensor --depth kernel --only @round=0-0 -o a-kernels "
        r"run.py $'a\011b' && "
    )


def test_a_model_is_replayed_as_it_was_loaded(cli, tmp_path):
    typed = "opscope dump --dtype fp32 --model m --data x.txt --attention=eager --trust-remote-code"
    assert settling_command(cli, tmp_path, task="tensor", command=typed.split()) == (
        "opscope diff a b --replay m --dtype fp32 --attention=eager --trust-remote-code"
    )


def test_nothing_matched_is_an_error(tmp_path):
    reference = recorded(tmp_path / "a", toy(), TOKENS)
    np.savez(tmp_path / "port.npz", hed=np.zeros(3))
    with pytest.raises(opscope.InputError, match=r'has "hed".*is "head".*name map'):
        opscope.diff(reference, tmp_path / "port.npz")


def test_atb_trees(runs, shared_data):
    trees = [shared_data / "atb" / f"filter{n}" for n in (0, 1)]
    assert opscope.diff(*trees).verdict == "identical"


def test_our_atb_trees(runs):
    model = toy()
    folders = runs(model, scaled(twin(model), "blocks.1.up"), {"task": "all", "format": "atb"})
    assert_fault(opscope.diff(*(folder / "atb_dump_data" for folder in folders)), "blocks.1.up")


def test_what_is_left_of_a_run_is_compared(runs):
    model = toy()
    reference, candidate = runs(model, scaled(twin(model), "blocks.1.up"), TENSORS)
    shutil.rmtree(candidate / "payloads")
    manifest = json.loads((candidate / "manifest.json").read_text())
    (candidate / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    found = opscope.diff(reference, candidate)
    assert_fault(found, "blocks.1.up")
    assert any("99" in notice for notice in found.notices)
    assert any("went by statistics" in notice for notice in found.notices)


def test_rounds_on_one_side_only_are_reported(tmp_path):
    model = toy()
    for name, count, only in (("a", 3, None), ("b", 2, None), ("c", 9, "@round=8")):
        with torch.no_grad(), opscope.dump(model, tmp_path / name, only=only):
            for _ in range(count):
                model(TOKENS)
    assert opscope.diff(tmp_path / "a", tmp_path / "b").notices == [
        "only the reference has round 2"
    ]
    found = opscope.diff(tmp_path / "a", tmp_path / "c")
    assert found.verdict == "identical"
    assert "no round in common" in found.notices[0]


@pytest.mark.parametrize("replay", [False, True])
def test_another_learning_rate_is_a_fault(tmp_path, replay):
    reference = train(toy(), tmp_path / "a", TENSORS)
    candidate = train(toy().bfloat16(), tmp_path / "b", TENSORS, rate=1.0)
    found = opscope.diff(reference, candidate, replay=toy() if replay else None)
    assert (found.verdict, found.finding.round) == ("fault", 1)
    assert "optimiser" in found.cause


def test_a_model_that_has_changed_since_is_not_believed(runs):
    model = toy()
    folders = runs(model, twin(model, torch.bfloat16), TENSORS)
    model.blocks[0].norm.eps = 1.0
    found = opscope.diff(*folders, replay=model)
    assert found.verdict != "fault"
    assert "blocks.0.norm does not compute what the reference run has" in found.notices[0]


def test_a_port_in_another_layout(tmp_path):
    model = toy()
    reference = recorded(tmp_path / "a", model, TOKENS, settings=TENSORS)
    head, block = (opscope.load_run(reference).tensor(path) for path in ("head", "blocks.0"))
    np.savez(tmp_path / "joined", **{"head": head.flatten(0, 1), "blocks.0": block})
    assert opscope.diff(reference, tmp_path / "joined.npz").verdict == "identical"
    np.savez(tmp_path / "turned", **{"head": head.mT, "blocks.0": block})
    found = opscope.diff(reference, tmp_path / "turned.npz")
    assert found.verdict == "differs"
    assert "head is [2, 20, 3] in the candidate, not [2, 3, 20]" in found.notices[0]


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float32, 1),
        (torch.float32, 1.03),
        (torch.bfloat16, 1),
        (torch.bfloat16, 1.06),
        (torch.bfloat16, 2),
    ],
)
def test_skimming_rounds_changes_no_answer(tmp_path, monkeypatch, dtype, factor):
    model = toy(width=32)
    batches = torch.randint(20, (60, 2, 5), generator=torch.Generator().manual_seed(0))
    for name, each in (("a", model), ("b", twin(model, dtype))):
        with torch.no_grad(), opscope.dump(each, tmp_path / name):
            for number, batch in enumerate(batches):
                if (name, number) == ("b", 50):
                    scaled(each, "blocks.1.up", factor)
                each(batch[:, : 2 + number % 4])
    in_full = opscope.diff(tmp_path / "a", tmp_path / "b")
    monkeypatch.setattr(search, "MAX_ROWS", 0)
    skimmed = opscope.diff(tmp_path / "a", tmp_path / "b")
    assert len(skimmed.rows) < len(in_full.rows) / 2
    assert (skimmed.verdict, skimmed.finding) == (in_full.verdict, in_full.finding)
    assert str(skimmed).splitlines()[0] == str(in_full).splitlines()[0]
