"""`comm replay` and `comm suite` on real ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest
from launches import OPSCOPE, TORCHRUN, free_port, launched, output_of, reaped, start, until

from opscope.api.runs import open_workload
from opscope.store.workloads import read_events

REPLAY = [*OPSCOPE, "comm", "replay", "-o", "run", "--json", "--device", "cpu"]
SWEEP = ["--frame", "collective_test", "--begin_size", 4096, "--end_size", 4096, "--iter_num", 5]
SMALL = ["--num_layers", 2, "--hidden_size", 32, "--num_attention_heads", 2, "--seq_length", 8]
SMALL += ["--vocab_size", 256]
ENDLESS = [*SWEEP, "--epoch_num", 1_000_000]


def pid_of(folder, rank):
    """Wait until the rank has finished a step."""
    file = folder / "ranks" / f"{rank}.json"
    until(lambda: file.exists() and '"steps"' in file.read_text())
    return json.loads(file.read_text())["pid"]


def test_a_generated_layout_sends_what_was_generated_in_its_order(cli, out, tmp_path):
    layout = ["--world_size", 4, "--tp", 2, "--pp", 2, "--sp", "--compute_time", 50]
    cli("comm", "generate", *SMALL, *layout, "--rank", 3, "-o", "plan")
    words = ["plan", "--nproc", 4, "--epoch_num", 2, "--warm-up", 0, "--device", "cpu"]
    text = cli("comm", "replay", *words, "-o", out).stdout
    assert text.startswith("GPT on 4 ranks over gloo")

    planned = read_events(open_workload(tmp_path / "plan"), 3)
    timed = read_events(open_workload(out), 3)
    assert [event[:8] for event in timed] == 2 * [event[:8] for event in planned]
    assert all(timed[n].end_ns <= event.start_ns for event in timed for n in event.after)
    computed_ns = sum(event.duration_ns for event in timed if event.op == "compute")
    assert computed_ns > 0.9 * 50_000 * sum(event.op == "compute" for event in timed)
    cli("diff", "plan", out)


def test_collectives_overlap_real_kernels_and_are_measured_as_nccl_tests_does(cli, out):
    words = ["--frame", "FSDP", *SMALL, "--nproc", 3, "--compute", "kernels", "--device", "cpu"]
    answer = json.loads(cli("comm", "replay", *words, "-o", out, "--json").stdout)
    assert (answer["steps"], answer["failure"]) == (3, None)
    assert {row["op"] for row in answer["rows"]} == {"all_gather", "reduce_scatter"}
    for row in answer["rows"]:
        assert row["algbw"] == pytest.approx(row["bytes"] / 1e9 / (row["mean_ns"] / 1e9))
        assert row["busbw"] == pytest.approx(row["algbw"] * 2 / 3)
        assert 0 < row["min_ns"] <= row["p50_ns"] <= row["p99_ns"] <= row["max_ns"]


def test_the_slow_rank_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time, torch.distributed as dist\n"
        "inner = dist.all_reduce\n"
        "def late(*args, async_op=False, **kwargs):\n"
        "    time.sleep(0.2 * async_op * (os.environ['RANK'] == '2'))\n"
        "    return inner(*args, async_op=async_op, **kwargs)\n"
        "dist.all_reduce = late\n"
    )
    words = [*REPLAY, *SWEEP, "--nproc", 3, "--epoch_num", 2, "--warm-up", 0]
    with reaped([start(words, tmp_path, PYTHONPATH=tmp_path)]) as (launch,):
        assert json.loads(output_of(launch))["slow"]["rank"] == 2


@pytest.mark.parametrize(
    ("rank", "death", "timeout_s"),
    [(0, signal.SIGKILL, 60), (2, signal.SIGSTOP, 10)],
    ids=["killed", "frozen"],
)
def test_a_dead_rank_is_named_and_the_results_so_far_are_kept(
    tmp_path, out, rank, death, timeout_s
):
    words = [*REPLAY, *ENDLESS, "--nproc", 3, "--timeout", timeout_s]
    with reaped([start(words, tmp_path)]) as (launch,):
        os.kill(pid_of(out, rank), death)
        answer = json.loads(output_of(launch, code=1))
    assert answer["failure"]["ranks"] == [rank]
    assert answer["rows"][0]["count"] >= 5
    assert read_events(open_workload(out), rank)


def test_torchrun_ends_the_others_and_they_still_name_the_dead_rank(tmp_path, out):
    torchrun = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    with reaped([start([*torchrun, *REPLAY[1:], *ENDLESS], tmp_path)]) as (launch,):
        os.kill(pid_of(out, 0), signal.SIGKILL)
        assert json.loads(output_of(launch, code=1))["failure"]["ranks"] == [0]


def test_a_workload_too_big_for_memory_is_refused_by_every_rank(tmp_path, out):
    words = [*REPLAY, "--frame", "collective_test", "--begin_size", "1e14", "--end_size", "1e14"]
    with launched(2, words, tmp_path) as ranks:
        errors = [json.loads(output_of(rank, code=2))["error"] for rank in ranks]
    assert all("needs 400 TB" in error and "--scale" in error for error in errors)
    assert not out.exists()


def test_ranks_on_separate_networks_and_disks_give_one_result(tmp_path):
    if not all(map(shutil.which, ("unshare", "ip"))):
        pytest.skip("unshare and ip are needed to make network namespaces")
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    cable = "ip link add name one type veth peer name two"
    if subprocess.run([*isolated, *cable.split()], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces and join them with a veth pair")

    node = """
        ip link set lo up; ip address add 10.9.0.$(($1 + 1))/24 dev $2; ip link set $2 up
        mkdir $2; cd $2; export GLOO_SOCKET_IFNAME=$2 RANK=$1; shift 2
        exec "$@"
    """
    (tmp_path / "node.sh").write_text(node)
    script = f"""
        {cable}
        unshare --net sh -c 'touch made; until ip link show two; do sleep 0.1; done >/dev/null 2>&1
            exec sh -e node.sh 1 two "$@"' sh "$@" &
        until [ -e made ]; do sleep 0.1; done
        ip link set two netns $!
        sh -e node.sh 0 one "$@"
        wait $!
    """
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": 29500}
    words = [*isolated, "sh", "-ec", script, "sh", *REPLAY, *SWEEP]
    with reaped([start(words, tmp_path, **place)]) as (launch,):
        assert json.loads(output_of(launch))["rows"][0]["count"] == 5
    assert open_workload(tmp_path / "two" / "run").ranks() == [1]
    assert len(read_events(open_workload(tmp_path / "one" / "run"), 1)) == 5


def test_the_suite_is_generated_whole_and_replayed_at_a_scale(cli, tmp_path):
    rows = json.loads(cli("comm", "suite", "-o", "planned", "--json").stdout)["rows"]
    assert [row["row"] for row in rows] == list(range(1, 11))
    assert rows[6]["parameters"] == 405_853_388_800

    words = ["--nproc", 2, "--scale", 1e-6, "--epoch_num", 1, "--warm-up", 0, "--device", "cpu"]
    done = cli("comm", "suite", *words, "--rows", "7-8", "--global_batch", 2, "-o", "ran", "--json")
    groups = [
        Counter(row["group"] for row in run["rows"]) for run in json.loads(done.stdout)["rows"]
    ]
    assert {"tp", "pp"} <= set(groups[0])
    assert "dp" in groups[1]


def test_a_file_of_aicb_replays_on_fewer_ranks(cli, tmp_path):
    (tmp_path / "aicb.csv").write_text(
        "comm_type,comm_group,comm_group_size,msg_size,stage,dst,src,additional,"
        "_elapsed_time,algbw,busbw,count\n"
        "CommType.all_gather,CommGroup.tp_group,8,8002,forward,None,None,,None,None,None,1\n"
        "CommType.all_reduce,CommGroup.dp_group,16,4000,step,None,None,,None,None,None,1\n"
    )
    assert "--scale 1" in cli("comm", "replay", "aicb.csv", "--nproc", 2, code=2).stderr
    done = cli(
        "comm", "replay", "aicb.csv", "--nproc", 2, "--scale", 1, "--device", "cpu", "--json"
    )
    rows = json.loads(done.stdout)["rows"]
    assert [(r["op"], r["ranks"], r["bytes"]) for r in rows] == [
        ("all_gather", 2, 8002),
        ("all_reduce", 2, 4000),
    ]


def test_a_file_of_simai_that_states_no_world_is_folded_when_asked(cli, tmp_path):
    (tmp_path / "simai.txt").write_text(
        "HYBRID_TRANSFORMER model_parallel_NPU_group: 8\n1\n"
        "layer -1 2000 ALLGATHER 800 1 NONE 0 1 ALLREDUCE 4000 100\n"
    )
    words = ["comm", "replay", "simai.txt", "--nproc", 2, "--device", "cpu", "--json"]
    assert "is for world_size=16" in cli(*words, code=2).stderr
    rows = json.loads(cli(*words, "--scale", 1).stdout)["rows"]
    assert [(r["group"], r["ranks"], r["bytes"]) for r in rows] == [("tp", 2, 800), ("dp", 2, 4000)]


def test_aiob_measures_once_for_all_ranks_and_only_if_the_workload_fits(cli, out, tmp_path):
    words = ["comm", "replay", *SMALL, "--nproc", 2, "--aiob_enable", "--device", "cpu", "-o", out]
    assert "shrink it with --scale" in cli(*words, "--hidden_size", 1 << 20, code=2).stderr
    assert not list(tmp_path.glob("**/compute.txt"))
    cli(*words, "--epoch_num", 1, "--warm-up", 0)
    assert len(list(tmp_path.glob("**/compute.txt"))) == 1
    first, second = (open_workload(out).rank_record(rank)["planned_ns"] for rank in (0, 1))
    assert first == second > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["replay"], "add --nproc N, or launch it with torchrun"),
        (["replay", "--nproc", 2, "--tp", 4], "tp=4 does not divide world_size=2"),
        (["replay", "--nproc", 2, "--world_size", 8], "is for world_size=8, and 2 ranks"),
        (["replay", "--nproc", 2, "--scale", 2], "--scale 2 cannot be used"),
        (["replay", "run", "--nproc", 2, "--tp", 2], "describes a job, and so does run"),
        (["suite", "--rows", "3-11"], '"3-11" is not among rows 1 to 10'),
        (["suite", "--nproc", 2], "row 3: tp=4 does not divide world_size=2"),
    ],
)
def test_bad_input_is_refused(cli, words, message):
    assert message in cli("comm", *words, code=2).stderr


def test_reading_a_replay_does_not_import_torch():
    modules = "opscope.api.workloads.views, opscope.report.replays, opscope.api.workloads.suites"
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
