"""`opscope comm generate`: AICB's command lines, its flags, its errors and what it stores."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import opscope
from opscope.api.workloads.generating import generate
from opscope.cli.main import app
from opscope.comm.anatomy import parameter_count
from opscope.comm.building import build_job
from opscope.comm.flags import SECTIONS, read_flags
from opscope.comm.generating.step import events_of_rank, step_of
from opscope.comm.job import Job
from opscope.comm.saved import events_for, job_of
from opscope.errors import InputError
from opscope.store.events import members_text, ranks_in
from opscope.store.run import RunFolder

SAMPLE = Path(__file__).parent / "samples" / "generated-v1"
LAUNCHER = "--nnodes 1 --node_rank 0 --nproc_per_node 8 --master_addr localhost --master_port 29500"
# From AICB's README, less --aiob_enable, which measures.
README_LINES = [
    f"{LAUNCHER} -m 7 --world_size 8 --tensor_model_parallel_size 2 --pipeline_model_parallel 1 "
    "--frame Megatron --global_batch 16 --micro_batch 1 --seq_length 2048 --swiglu "
    "--use_flash_attn",
    f"{LAUNCHER} -m moe --world_size 8 --tensor_model_parallel_size 4 --pipeline_model_parallel 1 "
    "--moe_enable --expert_model_parallel_size 1 --frame Megatron --global_batch 16 "
    "--num_experts 4 --moe_router_topk 2 --micro_batch 1 --sp --grouped_gemm --swiglu",
    "--frame DeepSpeed --zero_stage 3 -m 65 --epoch_num 100 --reduce_bucket_size=1000000000 "
    "--allgather_bucket_size=500000000 --param_persistence_threshold=1000000",
    "-m moe --world_size 512 --tensor_model_parallel_size 2 --pipeline_model_parallel 1 --sp "
    "--ep 16 --num_experts 64 --moe_router_topk 2 --moe_grouped_gemm --moe_enable "
    "--frame Megatron --global_batch 1024 --micro_batch 1 --seq_length 4096 --swiglu "
    "--use_flash_attn",
    "--frame DeepSpeed -m 7",
    "-m7 --swiglu 1 --bias_gelu_fusion --amp_enabled --pp_rank -1 --multi_all_reduce_enable 0",
    "--frame collective_test --world_size 2 --test_comm all_gather_into_tensor",
    "--frame=Megatron --world_size=16 --tensor_model_parallel_size=2 --micro_batch=1 "
    "--global_batch=8 --epoch_num=1 --num_layers=2 --hidden_size=64 --ffn_hidden_size=256 "
    "--num_attention_heads=4 '' --seq_len=128 --vocab_size=1000 --aiob_enable=",
]
IMPOSSIBLE_LINE = (
    "--world_size=32 --global_batch=64 --micro_batch=1 --num_layers=8 --num_attention_heads=176 "
    "--hidden_size=5120 --tensor_model_parallel_size=2 --seq_length=4096 --swiglu "
    "--ffn_hidden_size=16384 --moe_router_topk=4 --enable_sequence_parallel "
    "--expert_model_parallel_size=16 --num_experts=64 --moe_grouped_gemm --moe_enable "
    "--num_experts=4"
)


@pytest.fixture
def run(out):
    """Run the command in this process, which is quicker, and return all that it printed."""

    def invoke(line, code=0):
        done = CliRunner().invoke(app, ["comm", "generate", *shlex.split(line), "-o", str(out)])
        assert done.exit_code == code, (done.output, done.exception)
        return done.output

    return invoke


def test_the_answer_is_the_totals_of_the_stored_events(cli, out):
    flags = ("--suite-row", 5, "--global_batch=16", "--rank", 127)
    answer = json.loads(cli("comm", "generate", *flags, "-o", out, "--json").stdout)
    sums = opscope.load_run(out).table("events").group_by(["op", "group"])
    rows = sums.aggregate([("bytes", "sum"), ("bytes", "count")]).to_pylist()

    assert answer["parameters"] == 174_604_259_328
    assert {(c["op"], c["group"], c["count"], c["bytes"]) for c in answer["collectives"]} == {
        (r["op"], r["group"], r["bytes_count"], r["bytes_sum"]) for r in rows if r["group"]
    }
    assert RunFolder(out).ranks() == [127]
    assert "--force" in cli("comm", "generate", *flags, "-o", out, code=2).stderr
    assert cli("comm", "generate", *flags, "-o", out, "--force").stdout.count("\nNext: ") == 1


def test_it_imports_neither_torch_nor_transformers(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 9}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-X", "importtime", "-m", "opscope", "comm", "generate"]
    done = subprocess.run(
        [*command, "--hf-config", "."], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pyarrow.parquet" in imported
    assert not imported & {"torch", "transformers", "numpy.linalg", "opscope.cli.profile"}


@pytest.mark.parametrize("line", [*README_LINES, *(f"--suite_row {n}" for n in range(1, 11))])
def test_aicbs_command_lines_work(run, out, line):
    run(line)
    assert opscope.load_run(out).table("events").num_rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (IMPOSSIBLE_LINE, "num_attention_heads=176 does not divide hidden_size=5120"),
        ("-m 7 --world_size 16 --tp 4 --pp 3", "tp=4 * pp=3 does not divide world_size=16"),
        ("-m 7 --world_size 3 --tp 3", "tp=3 does not divide num_attention_heads=32"),
        (
            "-m 7 --world_size 4 --global_batch 6",
            "dp=4 * micro_batch=1 does not divide global_batch=6",
        ),
        ("-m 7 --world_size 64 --pp 64", "pp=64 is too many stages for num_layers=36"),
        (
            "-m 7 --world_size 4 --pp 4 --virtual-stages 3 --global_batch 6",
            "pp=4 does not divide the 6",
        ),
        ("-m 7 --world_size 3 --cp 3", "2 * cp=3 does not divide seq_length=2048"),
        ("-m moe --world_size 32 --ep 16", "ep=16 does not divide num_experts=8"),
        ("-m 7 --num_experts 2 --topk 3", "moe_router_topk=3 is more than num_experts=2"),
        ("-m 7 --num_experts 2 --world_size 2 --tp 2", "need sequence parallelism"),
        ("-m 7 --frame DeepSpeed --world_size 2 --tp 2", "tp=2 cannot be combined with --frame"),
        ("-m 7 --zero_stage 4", "zero_stage=4 does not exist"),
        ("-m 7 --world_size 2 --rank 2", "rank=2 is not in a world of world_size=2"),
        ("-m 7 --global_batch 1e9", "too many to hold in memory"),
        ("-m 7 --hidden_size 1e15", "does not fit in 64 bits"),
        ("-m 7 --zero_stage 0", "use 1, 2 or 3, or else --frame DDP"),
        ("-m 7 --compute_time 1e300", "give a number from 0 to 1e12"),
        ("-m 8", '-m: "8" is no preset'),
        ("-m 7 --suite_row 1", "each name a model"),
        ("--hf-config missing.json", "missing.json does not exist"),
        ("--wrold_size 8", "the closest is --world_size"),
        ("--num 8", "write it out"),
        ("--world_size", "--world_size has no value"),
        ("--world_size -2", '--world_size: "-2" cannot be used'),
        ("--micro_batch nan", '"nan" cannot be used'),
        ("--frame Colossal", "use one of Megatron, DeepSpeed"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(run, out, line, message):
    assert message in run(line, code=2)
    assert not out.exists()


def test_a_flag_beats_a_preset_and_the_frame_decides_its_meaning():
    job = build_job({"model_size": "65", "world_size": 16, "tensor_model_parallel_size": 2})
    assert (job.layout.tp, job.layout.pp, job.model.ffn_size) == (2, 2, 28672)
    assert build_job({"model_size": "65", "frame": "DeepSpeed"}).model.ffn_size == 22016
    assert build_job({"model_size": "7", "num_layers": 3}).model.layers == 3


def test_a_presets_layout_gives_way_to_flags_that_clash_with_it():
    notices = []
    job = build_job({"model_size": "moe", "world_size": 16, "num_experts": 4}, notices.append)
    assert (job.layout.dp, job.model.experts.count) == (16, 4)
    assert notices == [
        "-m moe is used without its tp=2, ep=8, as ep=8 does not divide num_experts=4"
    ]


def test_the_mlps_size_is_that_of_mixtrals_experts(tmp_path):
    config = {"model_type": "mixtral", "hidden_size": 64, "num_attention_heads": 8}
    config |= {"num_hidden_layers": 1, "vocab_size": 9, "intermediate_size": 100}
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    jobs = (build_job({"hf_config": str(tmp_path), "ffn_hidden_size": n}) for n in (100, 101))
    as_published, wider = (parameter_count(job.model) for job in jobs)
    assert wider - as_published == 4 * 3 * 64


def test_the_deepseek_frame_has_aicbs_defaults():
    model = build_job({"frame": "DeepSeek", "num_experts": 4, "ffn_hidden_size": 64}).model
    assert (model.latent.query_rank, model.gated) == (1536, True)
    assert (model.experts.shared_ffn_size, model.experts.dense_layers) == (128, (0, 1, 2))


def test_the_vocabulary_is_padded_as_asked():
    flags = {"model_size": "7", "world_size": 2, "tensor_model_parallel_size": 2}
    assert build_job(flags).padded_vocab_size == 50432
    assert build_job(flags | {"make_vocab_size_divisible_by": 8}).padded_vocab_size == 50272


def test_comm_alone_lists_its_commands_and_a_typo_gets_the_closest(cli):
    assert "\n  predict " in cli("comm").stdout
    assert "predict" in cli("comm", "predcit", code=2).stderr


SAMPLE_VALUES = {
    "frame": "FSDP",
    "dtype": "float16",
    "grad_dtype": "float16",
    "recompute": "full",
    "phase": "decode",
    "cp_comm_type": "a2a",
    "test_comm": "reduce",
    "zero_stage": "1",
    "routing_skew": "2",
    "make_vocab_size_divisible_by": "7",
}
NOT_OF_THE_STEP = ("model_size", "suite_row", "hf_config", "model_name", "rank", "epoch_num")


@pytest.mark.parametrize(
    "frame", ["Megatron", "DeepSpeed", "FSDP", "DDP", "inference", "collective_test"]
)
def test_no_flag_is_silently_ignored(frame):
    base = {"frame": frame, "world_size": 4, "num_layers": 4, "hidden_size": 64, "iter_num": 1}
    base |= {"num_attention_heads": 4, "seq_length": 16, "global_batch": 8}
    base |= {"param_persistence_threshold": 100, "prefetch_bucket_size": 1000}

    def outcome(flags):
        notices = []
        try:
            job = build_job(flags, notices.append)
            return step_of(job, 0).tally, parameter_count(job.model), notices
        except InputError as error:
            return str(error)

    sections = [
        flags for title, flags in SECTIONS.items() if not title.startswith(("AICB", "Compute"))
    ]
    ignored = set()
    for flag in (flag for flags in sections for flag in flags if flag.name not in NOT_OF_THE_STEP):
        if flag.name in base:
            continue
        values = ["true", "false"] if flag.is_switch else [SAMPLE_VALUES.get(flag.name, "2")]
        if all(outcome(base | read_flags([(flag.name, v)])) == outcome(base) for v in values):
            ignored.add(flag.name)
    assert not ignored


def test_compute_times_change_no_communication(run, out):
    job = build_job({"model_size": "7", "world_size": 4, "pipeline_model_parallel": 2})
    run("-m 7 --world_size 4 --pp 2 --compute_time 2.5")
    for rank in (0, 3):
        events = [
            e._replace(after=tuple(e.after), gemm=None) for e in events_for(RunFolder(out), rank)
        ]
        assert {e.duration_ns for e in events if e.op == "compute"} == {2500}
        assert [e._replace(duration_ns=None) for e in events] == [
            e._replace(gemm=None) for e in events_of_rank(job, rank)
        ]


def test_a_stored_job_comes_back_whole(out):
    job = build_job({"model_size": "deepseek16", "frame": "FSDP", "world_size": 2})
    assert job_of(RunFolder(generate(job, {"rank": 1}, out, False).folder)) == job
    assert Job.from_dict(json.loads(json.dumps(job.as_dict()))) == job


def test_a_workload_of_version_1_still_opens():
    run = RunFolder(SAMPLE)
    sent = [event.bytes for event in events_for(run, 0) if event.op == "send"]
    assert sent == [event.bytes for event in events_for(run, 1) if event.op == "recv"] == [256]


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([5], "5"),
        (range(3, 16384, 8), "3-16379:8"),
        ([0, 1, 8, 9], "0-1,8-9"),
        ([3, 1, 2], "3,1-2"),
    ],
)
def test_groups_are_written_briefly(ranks, text):
    assert members_text(ranks) == members_text(list(ranks)) == text
    assert list(ranks_in(text)) == list(ranks)
