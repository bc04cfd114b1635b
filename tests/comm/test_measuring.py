"""`comm measure`: real kernels, the compute description file, and fitting a cluster."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from opscope.api.workloads.compute_times import cluster_named, compute_timer
from opscope.comm.building import build_job
from opscope.comm.generating.step import step_of
from opscope.comm.measuring import stopwatch
from opscope.comm.measuring.kernels import kernel_of, operand_bytes
from opscope.comm.predicting.fitting import fit_links
from opscope.comm.predicting.sections import SECTIONS, sample_of
from opscope.errors import InputError
from opscope.formats.aiob import compute_text, read_compute_times
from opscope.store.events import Event
from opscope.store.run import RunFolder
from opscope.store.workloads import create_workload, write_events

SAMPLE = Path(__file__).parent / "samples" / "compute-v1.txt"
CPU = torch.device("cpu")
TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "seq_length": 32}
TINY |= {"vocab_size": 256, "global_batch": 2}
TINY_WORDS = [word for name, value in TINY.items() for word in (f"--{name}", value)]


def compute_us(job, file, rank=0):
    timer = compute_timer(job, {"comp_filepath": str(file)})
    tally = step_of(job, rank).tally.items()
    return sum(count * timer(event) for event, count in tally if event.op == "compute") / 1e3


def replay(folder, seconds_of):
    create_workload(folder, "", False, {"source": "replayed", "world_size": 2}, "measured")
    calls = [(op, 1 << power) for op in ("all_reduce", "all_gather") for power in range(10, 26)]
    for rank in (0, 1):
        # Rank 0 is early, and so also waits for rank 1.
        times = [round(1e9 * seconds_of(*call)) + 10**6 * (1 - rank) for call in calls]
        events = [
            Event(op, members="0-1", bytes=size, duration_ns=duration_ns, event=number)
            for number, ((op, size), duration_ns) in enumerate(zip(calls, times, strict=True))
        ]
        write_events(folder, rank, events)
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"swiglu": True, "use_flash_attn": True, "num_query_groups": 2},
        {"num_experts": 4, "moe_router_topk": 2, "moe_grouped_gemm": True},
        {"kv_lora_rank": 16, "swiglu": True, "frame": "FSDP"},
        {"frame": "inference", "phase": "decode"},
    ],
)
def test_every_compute_event_runs_and_a_gemm_does_its_flops(flags):
    job = build_job(TINY | flags)
    for event in sample_of(job):
        kernel = kernel_of(event, CPU, job.model)
        with FlopCounterMode(display=False) as counter:
            kernel()
        if event.kind in ("gemm", "weight_grad"):
            assert counter.get_total_flops() == event.flops


def test_a_kernel_too_large_is_timed_in_part_and_scaled(monkeypatch):
    ran = []

    def kernel_of(part, device, model):
        ran.append(part)
        return lambda: part.gemm[0] * part.gemm[1] * part.gemm[2] * part.gemm[3] / 1e11

    monkeypatch.setattr(stopwatch, "kernel_of", kernel_of)
    monkeypatch.setattr(stopwatch, "_seconds", lambda kernel, device: kernel())
    huge = Event("compute", kind="gemm", dtype="bfloat16", gemm=(3, 8192, 53248, 16384))
    measured = stopwatch.time_kernels([huge], CPU, None, lambda share, doing: None)[huge]
    assert measured.seconds[0] == pytest.approx(3 * 8192 * 53248 * 16384 / 1e11)
    assert measured.seconds[0] / measured.scale <= 0.1
    assert max(map(operand_bytes, ran)) < 100e6


def test_measure_writes_what_aicb_and_generate_read(cli, tmp_path):
    found = json.loads(cli("comm", "measure", *TINY_WORDS, "-o", "times.txt", "--json").stdout)
    text = (tmp_path / "times.txt").read_text()
    assert text.startswith("train_iter:")
    # AICB takes every such match, wherever in a line it is, for a forward time.
    averages = [float(number) for number in re.findall(r"time_gpu_avg:\s+(\d+(?:\.\d+)?)", text)]
    assert averages == pytest.approx(
        [found["sections"][s]["forward"]["avg_us"] for s in SECTIONS], abs=0.01
    )
    assert found["sections"]["mlp_linear_1"]["backward"]["avg_us"] > 0

    again = cli("comm", "measure", *TINY_WORDS, "-o", "times.txt", code=2)
    assert "--force" in again.stderr
    words = ["comm", "generate", *TINY_WORDS, "--world_size", 2, "--tp", 2, "--json"]
    timed = cli(*words, "--comp_filepath", "times.txt")
    assert "measured for tp=1" in timed.stderr
    assert json.loads(timed.stdout)["collectives"] == json.loads(cli(*words).stdout)["collectives"]


@pytest.mark.parametrize(("recompute", "forwards"), [("none", 1), ("full", 2)])
def test_a_files_times_are_for_one_layer_and_micro_batch(recompute, forwards):
    job = build_job(TINY | {"recompute": recompute})
    layer_us = forwards * (100 + 250.5) + 300 + 2 * 250.5
    assert compute_us(job, SAMPLE) == pytest.approx(2 * 2 * layer_us, abs=0.1)


def test_aicbs_example_loads(shared_data):
    layer_us = 70 + 889 + 512 + 349 + 71 + 1408 + 257 + 742
    pass_us = 3 * (2 * layer_us + 799 + 70 + 12824)
    file = shared_data / "aicb" / "Example.txt"
    assert compute_us(build_job(TINY), file) == pytest.approx(2 * pass_us + 17374, abs=0.1)


def test_the_sample_is_written_back_as_it_was():
    assert compute_text(read_compute_times(SAMPLE)) == SAMPLE.read_text()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("opscope_compute_version: 2", r':1: the version is "2".*upgrade'),
        ("Emb:\n  time_gpu_avg: -3", r':2: "time_gpu_avg" is "-3"; write microseconds'),
        ("Emb:\n  time_gpu_avg: 1,408", r":2: .*ambiguous"),
        ("Emb:\n  time_gpu_avgg: 3", r':2: "time_gpu_avgg" is no key; closest is "time_gpu_avg"'),
        ("Emb:\n  time_gpu_max: 3", r':1: "Emb" has no "time_gpu_avg"'),
        ("Emb:\n  time_gpu_avg: 3\nEmb:", r':3: "Emb" is also at'),
        ("train_iter:10", r"holds no kernel's time"),
    ],
)
def test_a_bad_file_gets_place_value_and_fix(tmp_path, text, error):
    (file := tmp_path / "bad.txt").write_text(text)
    with pytest.raises(InputError, match=error):
        read_compute_times(file)


def test_a_link_is_fitted_for_each_collective(out):
    def seconds_of(op, size):
        return 2 * 50e-6 + size / 2e9 if op == "all_reduce" else 80e-6 + size / 2 / 0.5e9

    links = fit_links([RunFolder(replay(out, seconds_of))], lambda notice: None)
    assert links.devices_per_node == 2
    for op, rate in {"all_reduce": (2, 50), "all_gather": (0.5, 80), "broadcast": (2, 50)}.items():
        assert tuple(vars(links.within_node.rate_of(op)).values()) == pytest.approx(rate, rel=1e-3)


def test_a_fitted_cluster_computes_as_long_as_the_kernels_took(cli, out, tmp_path):
    words = [*TINY_WORDS, "--frame", "DDP", "--world_size", 2]
    cli(
        "comm", "measure", *words, "--replay", replay(out, lambda op, size: size / 1e9), "-o", "fit"
    )
    assert cluster_named(str(tmp_path / "fit")).within_node.rate.gb_per_s == pytest.approx(
        1, rel=1e-3
    )
    found = json.loads(cli("comm", "predict", *words, "--cluster", "fit", "--json").stdout)
    job = build_job(TINY | {"frame": "DDP", "world_size": 2})
    assert found["compute_s"] * 1e6 == pytest.approx(compute_us(job, tmp_path / "fit"), rel=0.02)
