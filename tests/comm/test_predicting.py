"""`comm predict` and `comm plan`: published runs, memory by the papers' formulas, and the CLI."""

import json
import runpy
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import opscope
from opscope.api.show_kinds import view_of_run
from opscope.api.workloads.compute_times import cluster_named
from opscope.api.workloads.planning import plan_flags
from opscope.api.workloads.predicting import predict_flags
from opscope.comm.anatomy import parameter_count
from opscope.comm.building import build_job
from opscope.comm.flags import read_flags
from opscope.comm.generating.step import step_of
from opscope.comm.predicting.cluster import H100
from opscope.comm.predicting.cluster_file import cluster_text
from opscope.comm.predicting.estimates import Estimator
from opscope.comm.predicting.layouts import candidates
from opscope.comm.predicting.prediction import predict_job
from opscope.comm.totals import totals_of
from opscope.errors import InputError
from opscope.store.events import Event
from opscope.store.run import RunFolder
from opscope.store.workloads import create_workload, write_events

SAMPLES = Path(__file__).parent / "samples"
RUNS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "comm_published.py"))["RUNS"]
SMALL = "--num_layers 8 --hidden_size 1024 --num_attention_heads 16"


def flags_of(text):
    typed = (part.split() for part in text.split("--")[1:])
    return read_flags((name, value[0] if value else None) for name, *value in typed)


def predicted(text):
    return predict_flags({"cluster": "h100"} | flags_of(text))


@pytest.mark.parametrize(
    ("source", "mean", "worst"),
    [
        ("Korthikanti, A100", 0.036, 0.088),
        ("Llama 3, H100", 0.1, 0.1),
        ("MPT FSDP, H100", 0.07, 0.17),
    ],
)
def test_published_step_times(source, mean, worst):
    runs = [run for run in RUNS if run.source == source]
    errors = [abs(predicted(run.flags).prediction.step_s / run.step_s - 1) for run in runs]
    assert statistics.fmean(errors) < mean
    assert max(errors) < worst


@pytest.mark.parametrize("run", [run for run in RUNS if run.peak_gib], ids=lambda run: run.name)
def test_published_peaks_of_memory(run):
    found = predicted(run.flags).prediction
    assert found.memory.total == pytest.approx(run.peak_gib * 2**30, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "per_value"),
    [
        # Korthikanti et al., Table 2, with t = 8 and 5as/h = 80.
        ("", 10 + 24 / 8 + 80 / 8),
        ("--sp", (34 + 80) / 8),
        ("--recompute selective", 10 + 24 / 8),
        ("--sp --recompute selective", 34 / 8),
        ("--sp --use_flash_attn", 34 / 8),
        ("--recompute full", 2),
    ],
)
def test_activations_are_those_of_korthikanti_et_al(flags, per_value):
    def activations(layers):
        job = f"--m 175 --num_layers {layers} --tp 8 --pp 8 --world_size 64 --global_batch 64"
        return predicted(f"{job} {flags}").prediction.memory.activations

    # The first stage holds as many micro-batches as there are stages.
    assert (activations(192) - activations(96)) / 96 == pytest.approx(
        per_value * 2048 * 12288, rel=0.01
    )


@pytest.mark.parametrize(
    ("flags", "per_parameter"),
    [
        ("", 18),
        ("--use_distributed_optimizer", 6 + 12 / 64),
        ("--frame DDP", 16),
        ("--zero_stage 1", 4 + 12 / 64),
        ("--zero_stage 2", 2 + 14 / 64),
        ("--zero_stage 3", 16 / 64),
        ("--frame FSDP", 16 / 64),
        ("--frame DDP --dtype float32", 16),
        ("--frame inference", 2),
    ],
)
def test_model_state_is_that_of_the_zero_paper(flags, per_parameter):
    found, _, job, _ = predicted(f"{SMALL} --world_size 64 {flags}")
    state = found.memory.weights + found.memory.gradients + found.memory.optimizer
    assert state == pytest.approx(per_parameter * parameter_count(job.model), rel=1e-4)


def test_an_unfused_mlp_saves_what_pytorch_saves(tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def saved_bytes(width):
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = LlamaConfig(intermediate_size=width, vocab_size=16, **sizes)
        config.save_pretrained(tmp_path)
        model, saved = LlamaForCausalLM(config), {}

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(torch.zeros(4, 24, dtype=torch.long))
        real = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        job = f"--hf-config {tmp_path} --frame DDP --dtype float32 --seq_length 24 --micro_batch 4"
        memory = predicted(job).prediction.memory
        return real - memory.weights - memory.activations

    assert saved_bytes(128) == saved_bytes(64)


@pytest.mark.parametrize("layout", ["", "--tp 2", "--tp 2 --sp", "--cp 2", "--num_experts 4"])
def test_pytorchs_selective_recomputation_is_between_none_and_full_and_sends_no_more(layout):
    job = f"{SMALL} --swiglu --frame FSDP --world_size 4 {layout} --recompute"
    runs = [predicted(f"{job} {how}") for how in ("none", "selective", "full")]
    steps = [step_of(run.job, 0) for run in runs]
    assert steps[0].saved[1] > steps[1].saved[1] > steps[2].saved[1]
    assert runs[0].prediction.step_s < runs[1].prediction.step_s < runs[2].prediction.step_s
    assert steps[1].saved[0] == 0
    assert totals_of(steps[1].tally.items()) == totals_of(steps[0].tally.items())


def test_pytorchs_loss_holds_two_gradients_in_float32():
    found = predicted(f"{SMALL} --frame DDP --vocab_size 100000").prediction
    assert found.memory.buffers == 2 * 2048 * 100_000 * 4


def test_decoding_holds_a_cache_and_runs_at_the_speed_of_memory():
    llama = "--m 7 --num_query_groups 8 --frame inference --phase decode --seq_length 4096"
    found = predicted(f"{llama} --micro_batch 4").prediction
    assert found.memory.activations == 4 * 4096 * 32 * 2 * 8 * 128 * 2
    read_s = (found.memory.weights + found.memory.activations) / 3.35e12
    assert read_s < found.step_s < 2.5 * read_s


@pytest.mark.parametrize("batch", [16, 512])
def test_a_plan_has_the_fastest_layouts_that_fit_as_predict_has_them(batch):
    flags = flags_of(f"--m 13 --world_size 8 --global_batch {batch} --cp 1 --virtual_stages 1")
    flags |= {"micro_batch": 2}
    found = plan_flags(flags, H100, 3)

    every = [predict_job(job, H100) for job in candidates(found.chosen, 8, flags, 8)]
    fitting = sorted((p for p in every if p.memory.total <= 80e9), key=lambda p: p.step_s)
    assert 3 < len(fitting) < len(every)
    for (job, own), expected in zip(found.ranked, fitting[:3], strict=True):
        assert job.micro_batch == 2
        assert (own.step_s, own.bubble_s) == pytest.approx((expected.step_s, expected.bubble_s))
        assert own.memory == expected.memory


@pytest.mark.parametrize(
    "model",
    [
        "--m 13 --num_layers 6 --sp --use-distributed-optimizer",
        "--m deepseek16 --num_layers 3 --num_experts 8 --grouped_gemm --routing_skew 1 --cp 1",
    ],
)
def test_no_layout_beats_the_estimate_by_which_a_plan_rules_it_out(model):
    flags = flags_of(f"{model} --world_size 8 --global_batch 4 --use_flash_attn")
    estimator = Estimator(H100)
    for job in candidates(build_job(flags | {"world_size": 1}), 8, flags, 8):
        estimate, found = estimator.estimate(job), predict_job(job, H100)
        assert estimate.step_s <= found.step_s * 1.001
        assert estimate.memory_bytes <= found.memory.total


def test_a_plan_takes_a_batch_too_large_for_one_rank():
    flags = flags_of(f"{SMALL} --frame DDP --world_size 4096 --global_batch 262144 --tp 1 --cp 1")
    assert plan_flags(flags, H100, 1).chosen.global_batch == 262144


def test_a_plan_spreads_experts():
    found = plan_flags(flags_of("--m moe --world_size 16 --global_batch 32 --pp 1"), H100, 1)
    assert found.chosen.layout.ep > 1


def test_the_command_that_a_plan_suggests_predicts_its_first_row(cli):
    words = f"comm plan {SMALL} --world_size 4 --global_batch 16 --cluster a100-80g".split()
    first = json.loads(cli(*words, "--json").stdout)["layouts"][0]
    suggested = shlex.split(cli(*words).stdout.splitlines()[-1])[2:]
    found = json.loads(cli(*suggested, "--json").stdout)
    assert (found["step_s"], found["memory_bytes"]) == pytest.approx(
        (first["step_s"], first["memory_bytes"])
    )


def test_a_plan_with_nothing_that_fits_says_by_how_much(cli):
    flags = "-m 175 --world_size 4 --global_batch 4 --cluster h100 --json"
    found = json.loads(cli("comm", "plan", *flags.split(), code=1).stdout)
    assert found["layouts"] == []
    assert found["smallest"]["over_bytes"] == pytest.approx(18 * 175e9 / 4 - 80e9, rel=0.03)


def test_a_plan_that_cannot_run_gives_the_numbers_that_clash():
    with pytest.raises(InputError, match=r"tp=4 \* pp=3 does not divide world_size=16"):
        plan_flags(flags_of("--m 13 --world_size 16 --tp 4 --pp 3"), H100, 1)


def test_a_stored_workload_is_predicted_as_its_flags_are_and_keeps_its_schedule(cli, out):
    flags = f"{SMALL} --world_size 4 --pp 2 --global_batch 8"
    cli("comm", "generate", *flags.split(), "--cluster", "a100-80g", "-o", "workload")
    done = cli("comm", "predict", "workload", "--cluster", "h100", "-o", out, "--json")
    found = json.loads(done.stdout)
    assert found["step_s"] == predicted(flags).prediction.step_s
    parts_s = found["compute_s"] + found["exposed_communication_s"] + found["bubble_s"]
    assert parts_s == pytest.approx(found["step_s"])

    rows = opscope.load_run(out).table("events").to_pylist()
    passes = [r for r in rows if r["op"] == "compute" and r["micro_batch"] is not None]
    order = [f"{r['phase'][0]}{r['micro_batch']}" for r in passes if r["rank"] == 0]
    assert order == ["f0", "f1", "b0", "f2", "b1", "f3", "b2", "b3"]
    assert max(row["end_ns"] for row in rows) == pytest.approx(found["step_s"] * 1e9)


@pytest.mark.parametrize(
    ("words", "code"),
    [(f"predict {SMALL} --pp 2", 0), (f"plan {SMALL}", 0), ("plan -m 175", 1)],
)
def test_show_repeats_a_stored_answer(cli, out, words, code):
    said = cli("comm", *words.split(), "--world_size", 2, "-o", out, code=code).stdout.splitlines()
    shown = cli("show", out).stdout.splitlines()
    assert shown[:-1] == said[: len(shown) - 1]
    assert shown[-1] == said[-1]


@pytest.mark.parametrize("kind", ["prediction", "plan"])
def test_an_answer_of_version_1_is_still_shown(kind):
    store = RunFolder(SAMPLES / f"{kind}-v1")
    data, lines = view_of_run(store, limit=None)
    assert data["cluster"] == "h100"
    assert "Predicted step: " in lines[0] + lines[1]

    with pytest.raises(InputError, match=f"--warm-up is for profiles, and .* holds a {kind}"):
        view_of_run(store, limit=None, warm_up=0)
    del store.manifest[kind]["cluster"]
    with pytest.raises(InputError, match=f"its {kind} cannot be read"):
        view_of_run(store, limit=None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-m 7 --seq_length 1e18", "does not fit in 64 bits"),
        ("config.json", "give a model's config as --hf-config"),
    ],
)
def test_what_cannot_be_predicted_is_explained_and_writes_nothing(cli, out, words, message):
    assert message in cli("comm", "predict", *words.split(), "-o", out, code=2).stderr
    assert not out.exists()


def test_a_recording_keeps_its_compute_and_gets_the_clusters_links(cli, out):
    create_workload(out, "", False, {"source": "recorded", "world_size": 2}, "measured")
    sync = Event("all_reduce", group="dp", members="0-1", bytes=10**11, event=1, after=[0])
    for rank, duration_ns in enumerate((10**9, 3 * 10**9)):
        write_events(out, rank, [Event("compute", duration_ns=duration_ns), sync])
    done = cli("comm", "predict", out, "--cluster", SAMPLES / "cluster-v1.yaml", "--json")
    assert json.loads(done.stdout)["step_s"] == pytest.approx(3 + 1, rel=1e-4)


@pytest.mark.parametrize("command", ["predict", "plan"])
def test_torch_is_not_imported(tmp_path, command):
    words = ["comm", command, *SMALL.split(), "--cluster", str(SAMPLES / "cluster-v1.yaml")]
    python = [sys.executable, "-X", "importtime", "-m", "opscope"]
    done = subprocess.run(
        [*python, *words], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "opscope.comm.predicting.simulation" in imported
    assert "torch" not in imported


def test_a_cluster_file_is_read_and_written(tmp_path):
    lab = cluster_named(str(SAMPLES / "cluster-v1.yaml"))
    assert (lab.name, lab.device.peak_tflops, lab.between_nodes.rate.gb_per_s) == ("lab", 120, 12.5)
    assert vars(lab.within_node.rate_of("all_to_all")) == {"gb_per_s": 50, "latency_us": 2}
    (tmp_path / "cluster.yaml").write_text(cluster_text(lab))
    assert cluster_named(str(tmp_path)) == lab


def test_a_cluster_file_may_change_a_built_in_one(tmp_path):
    (file := tmp_path / "slow.yaml").write_text("base: H100\nbetween_nodes: {gb_per_s: 1}\n")
    assert cluster_named(str(file)).device == H100.device
    job = f"{SMALL} --frame DDP --world_size"
    slow = [predicted(f"{job} {ranks} --cluster {file}").prediction.step_s for ranks in (8, 16)]
    assert slow[0] == predicted(f"{job} 8").prediction.step_s
    assert slow[1] > 2 * predicted(f"{job} 16").prediction.step_s


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("version: 2\nwarp_drive: 1", r':1: "version" is 2; this opscope reads version 1'),
        ("base: h100\ndevice:\n  peak_tflop: 1", r':3: "peak_tflop" is no key; closest is "peak_t'),
        ("base: h100\nwithin_node:\n  gb_per_s: 0", r':3: "gb_per_s" is 0; it should be'),
        ("base: h100\ndevice: {matmul_efficiency: 80}", r':2: "matmul_efficiency" is 80'),
        ("base: h100\nwithin_node: {by_op: {alreduce: {}}}", r'closest is "all_reduce"'),
        ("device:\n  peak_tflops: 1", r':1: "device.memory_gb" is missing; add it'),
    ],
)
def test_a_bad_cluster_file_gets_place_value_and_fix(tmp_path, text, error):
    (file := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=error):
        cluster_named(str(file))


def test_a_very_long_step_is_predicted_from_its_first_rounds():
    def step_s(batches):
        job = f"{SMALL} --world_size 4 --pp 4 --virtual_stages 2 --global_batch {batches}"
        return predicted(job).prediction.step_s

    assert step_s(40_040) == pytest.approx(step_s(40) + 1000 * (step_s(80) - step_s(40)))
