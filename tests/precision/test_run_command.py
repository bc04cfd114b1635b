"""`opscope run` and `opscope diff`, on scripts that know nothing of opscope."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launches import launched, output_of
from models import TOKENS, toy
from ruled import logged, logging, rules_file, section

import opscope
from opscope.api.rules.targets import run_under_rules
from opscope.api.running.options import Options
from opscope.inputs.model_request import ModelRequest

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
TRAIN = """
import torch
from models import TOKENS, toy

model = toy()
groups = model.head.parameters(), model.blocks.parameters()
optimisers = [torch.optim.SGD(group, lr=0.1) for group in groups]
for step in range(3):
    for row in TOKENS:
        model(row[None]).square().mean().backward()
    for optimiser in optimisers:
        optimiser.step()
        optimiser.zero_grad()
    print("trained", step)
"""


@pytest.fixture
def run(cli, tmp_path):
    def run(*words, script=TRAIN, code=0):
        (tmp_path / "train.py").write_text(script)
        return cli("run", *words, "train.py", code=code, env=ENVIRONMENT)

    return run


def test_a_step_ends_once_for_all_its_optimisers(run, cli, tmp_path, out):
    (tmp_path / "mine.py").write_text(
        "import opscope\n@opscope.register_feature(merge='sum')\ndef Rows(x): return len(x)\n"
    )
    file = rules_file(tmp_path, section("head", Rows={"tensors": ["output"]}))
    done = run("--rules", file, "--recipe", "mxfp8", "--features", "mine.py", "-o", out, "--json")
    answer = json.loads(done.stdout)
    assert [answer[key] for key in ("steps", "layers", "recipe", "gemms")] == [
        3,
        5,
        "mxfp8",
        "emulated",
    ]
    assert logged(out) == {("head", "output", "Rows", step): 2 for step in range(3)}
    assert "head   output  Rows" in cli("show", out, "--only", "head").stdout


def test_explain_names_each_line_and_trains_nothing(run, tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "recipe: fp8\n"
        "spare:\n  enabled: true\n  layers: {layer_types: [head, hed]}\n"
        "  DisableFP8GEMM: {enabled: true, gemms: [wgrad]}\n"
    )
    script = TRAIN.replace(
        "model = toy()", "model = toy(); model.blocks[0].act.forward = lambda x: x @ x.mT @ x"
    )
    done = run("--rules", "rules.yaml", "--explain", script=script)
    row = next(line for line in done.stdout.splitlines() if line.startswith("head "))
    assert [cell.strip() for cell in row.split("  ") if cell.strip()][1:] == [
        "E4M3 x E4M3 [1]",
        "E5M2 x E4M3 [1]",
        "high precision [2]",
    ]
    assert "\n[1] rules.yaml:1\n[2] DisableFP8GEMM rules.yaml:5\n" in done.stdout
    assert (
        "Not under control:\n  a product outside a linear layer\n    blocks.0.act/aten.bmm\n\n"
        in done.stdout
    )
    assert '"hed" matches no layer; closest is "head"' in done.stdout
    assert "trained" not in done.stdout
    assert not (tmp_path / "opscope-runs").exists()


def test_explain_folds_the_blocks_of_a_deep_model(run, tmp_path):
    spared = section({"layer_types": ["up"], "layer_numbers": [0, "7-9"]}, DisableFP8Layer={})
    file = rules_file(tmp_path, spared, logging("down", stats=["max"]), recipe="fp8")
    done = run("--rules", file, "--explain", script=TRAIN.replace("toy()", "toy(depth=40)"))
    assert len(done.stdout.splitlines()) < 25
    words = " ".join(done.stdout.split())
    assert "blocks.*.up (0, 7-9) high precision" in words
    assert "blocks.*.up (1-6, 10-39) E4M3 x E4M3" in words
    assert "\n    blocks.*.down (0-39)\n" in done.stdout


def test_a_skipped_step_and_one_inside_backward_each_end_where_they_should(run, tmp_path, out):
    script = """
import torch
model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)), torch.ones(1, 2)
optimiser, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler("cpu", 2.0)
for size in (torch.inf, 3):
    optimiser.zero_grad()
    scaler.scale(model(x).sum() * size).backward()
    scaler.step(optimiser)
    scaler.update()
model[1].weight.register_post_accumulate_grad_hook(lambda _: optimiser.step())
model(x).sum().backward()
"""
    file = rules_file(tmp_path, logging(stats=["max"], tensors=["gradient"]))
    run("--rules", file, "-o", out, script=script)
    found = logged(out)
    assert {(key[0], key[3]) for key in found} == {(p, s) for p in "01" for s in range(3)}
    assert [found["1", "gradient", "max", step] for step in range(3)] == [torch.inf, 3, 1]


def test_explain_waits_for_every_model_and_lists_a_borrowed_weight(run, tmp_path):
    script = """
import torch
encoder = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
encoder.forward = lambda x: encoder[0](x) @ encoder[1].weight
decoder, unused = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
decoder(encoder(torch.ones(1, 2))).sum().backward()
torch.optim.SGD(encoder.parameters(), lr=0.1).step()
print("trained")
"""
    file = rules_file(tmp_path, logging("Linear"))
    done = run("--rules", file, "--explain", "--json", script=script)
    answer = json.loads(done.stdout)
    assert [layer["path"] for layer in answer["layers"]] == ["0", "1", "Linear"]
    assert [gemm["path"] for gemm in answer["uncontrolled"]] == ["", "1"]
    assert answer["problems"] == []
    assert "trained" not in done.stderr
    assert "opscope:" not in done.stderr


def test_faults_end_the_command_before_training(run, tmp_path, out):
    done = run("--rules", rules_file(tmp_path, logging(stats=["mx"])), "-o", out, code=2)
    assert '"mx" is no statistic; closest is "max"' in done.stderr
    assert not out.exists()
    clash = [section("head", SetPrecision={"precision": name}) for name in ("int8", "bf16")]
    done = run("--rules", rules_file(tmp_path, *clash), "-o", out, code=2)
    assert "SetPrecision contradicts SetPrecision" in done.stderr
    assert "trained" not in done.stdout


def train(folder, *sections):
    model = toy()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with opscope.rules(model, rules_file(folder.parent, logging(), *sections), folder):
        for _ in range(6):
            model(TOKENS).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            opscope.step()
    return folder


@pytest.mark.parametrize(
    ("gemm", "tensor"), [("fprop", "output"), ("dgrad", "dgrad"), ("wgrad", "wgrad")]
)
def test_diff_finds_the_step_and_the_layer_where_runs_part(gemm, tensor, cli, tmp_path):
    fault = {"gemms": [gemm], "quant_format": "FP8E4M3", "start_step": 3}
    plain, faulty = train(tmp_path / "a"), train(tmp_path / "b", section("1.up", FakeQuant=fault))
    found = opscope.diff(plain, faulty)
    assert (found.verdict, found.culprit, found.step) == ("differs", "blocks.1.up", 3)
    first = cli("diff", plain, faulty, code=1).stdout.splitlines()[0]
    assert first == f"differs: the runs begin to drift at step 3, in the {tensor} of blocks.1.up"
    assert opscope.diff(plain, faulty, only="blocks.0@round=0-2").verdict == "identical"
    assert opscope.diff(plain, faulty, ignore="blocks.1.up").culprit != "blocks.1.up"


RANKS = """
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import opscope
from models import TOKENS, toy

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for kind in sys.argv[1:]:
    model = wrapped = toy(width=16)
    if kind.startswith("ddp"):
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for block in model.blocks:
        block.act.inplace = False
        if kind.startswith("fsdp"):
            fully_shard(block.up, mesh=mesh)
            fully_shard(block, mesh=mesh)
        if kind.startswith("tp"):
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if kind.startswith("fsdp"):
        fully_shard(model, mesh=mesh)
    recipe = kind.partition("+")[2] or None
    with opscope.rules(wrapped, "rules.yaml", kind, recipe=recipe, per_rank=kind == "ddp_apart"):
        for step in range(2):
            batch = TOKENS if kind.startswith("tp") else TOKENS[dist.get_rank()][None]
            wrapped(batch).square().sum().backward()
            opscope.step()

Block = type("Block", (torch.nn.Sequential,), {"__module__": "megatron.core"})
stage = torch.nn.Sequential(Block(torch.nn.Linear(2, 2)))
stage[0].layer_number = dist.get_rank() + 1
stage.add_module(f"only_{dist.get_rank()}", torch.nn.Linear(2, 2))
with opscope.rules(stage, "stages.json", "stages"):
    stage(torch.full((1, 2), 1.0 + dist.get_rank())).sum().backward()
    opscope.step()
dist.destroy_process_group()
"""


def on_two_ranks(folder, *words):
    with launched(2, [sys.executable, *words], folder, **ENVIRONMENT) as ranks:
        for rank in ranks:
            output_of(rank)


def test_two_ranks_log_what_one_process_does_on_the_joined_batch(tmp_path):
    stats = ["min", "max", "mean", "std", "l1_norm", "l2_norm"]
    file = rules_file(tmp_path, logging("blocks", stats))
    (tmp_path / "ranks.py").write_text(RANKS)
    (tmp_path / "stages.json").write_text(json.dumps({"all": logging(stats=["max"])}))
    kinds = ["ddp", "fsdp", "tp", "ddp+fp8_delayed", "fsdp+fp8_delayed", "tp+fp8_delayed:e4m3"]
    on_two_ranks(tmp_path, "ranks.py", *kinds, "ddp_apart")
    for kind in kinds:
        model, alone = toy(width=16), tmp_path / f"alone-{kind}"
        with opscope.rules(model, file, alone, recipe=kind.partition("+")[2] or None):
            for _ in range(2):
                model(TOKENS).square().sum().backward()
                opscope.step()
        assert logged(tmp_path / kind) == pytest.approx(logged(alone), rel=1e-4, abs=1e-6), kind
        assert set(opscope.load_run(tmp_path / kind).table("stats")["rank"].to_pylist()) == {None}
    assert set(opscope.load_run(tmp_path / "ddp_apart").table("stats")["rank"].to_pylist()) == {
        0,
        1,
    }
    assert opscope.diff(tmp_path / "alone-ddp", tmp_path / "ddp").verdict == "rounding"

    rows = opscope.load_run(tmp_path / "stages").table("stats").to_pylist()
    inputs = {row["name"]: row["value"] for row in rows if row["tensor"] == "activation"}
    assert (inputs["0.0"], inputs["1.0"], len(inputs)) == (1, 2, 4)
    assert opscope.diff(tmp_path / "stages", tmp_path / "stages").verdict == "identical"


def test_under_a_launcher_an_unmodified_script_is_merged(tmp_path, out):
    wrap = "torch.distributed.init_process_group('gloo'); model = toy()"
    (tmp_path / "train.py").write_text(TRAIN.replace("model = toy()", wrap))
    file = rules_file(tmp_path, logging("head", ["l1_norm"], ["output", "weight"]))
    on_two_ranks(tmp_path, "-m", "opscope", "run", "--rules", file, "-o", out, "train.py")
    model, found = toy(), logged(out)
    assert len(found) == 6
    assert found["head", "output", "l1_norm", 0] == pytest.approx(
        2 * model(TOKENS).abs().sum().item()
    )
    assert found["head", "weight", "l1_norm", 0] == pytest.approx(
        model.head.weight.abs().sum().item()
    )


def test_a_frozen_model_runs_forward_only(monkeypatch, tmp_path, out):
    model = toy().requires_grad_(False)
    loaded = SimpleNamespace(model=model, batches=[TOKENS], run=model, description="tokens")
    monkeypatch.setattr("opscope.api.running.tuned_models.load", lambda _: loaded)
    options = Options(kind="rules", rules=str(rules_file(tmp_path, logging())))
    run_under_rules(ModelRequest("toy"), out, options, force=False)
    assert {key[1] for key in logged(out)} == {"activation", "weight", "output"}


def test_a_script_that_fails_before_any_model_passes_its_code_on(run):
    done = run("--recipe", "fp8", "-o", "early", script="raise SystemExit(7)", code=7)
    assert done.stdout.startswith("No model ran, so early is empty.")
