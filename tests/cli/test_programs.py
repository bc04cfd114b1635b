"""Unmodified programs, through the real command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from models import LAYERS, TOKENS, column, rows, stored, toy

import opscope

PREAMBLE = f"""
import os, sys
sys.path.append({str(Path(__file__).parents[1])!r})
assert "torch" not in sys.modules or __name__ != "__main__" or "RANK" in os.environ
import torch
from models import TOKENS, toy
"""

SPAWNER = """
def work():
    torch.set_num_threads(1)  # torch's own threads do not survive a fork.
    toy()(TOKENS)

if __name__ == "__main__":
    work()
    for method in ("spawn", "fork"):
        child = torch.multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
"""


@pytest.fixture
def script(tmp_path):
    def write(body, name="script.py"):
        (tmp_path / name).write_text(PREAMBLE + body)
        return name

    return write


def test_a_script_gets_its_arguments_and_json_stays_clean(cli, script, out):
    name = script("""
import threading, time
print("args", sys.argv[1:], __name__)
os.system("echo from a child")
model = toy()
model.head.weight.data[3, 3] = float("nan")
threading.Thread(target=lambda: (time.sleep(0.3), model(TOKENS))).start()
sys.exit(7)
""")
    done = cli("dump", "--json", "--depth", "Layer", "-o", out, name, "--json", "-o", "x", code=7)
    assert "args ['--json', '-o', 'x'] __main__" in done.stderr
    assert "from a child" in done.stderr
    answer = json.loads(done.stdout)
    assert (answer["ops"], answer["rounds"], answer["first_non_finite"]) == (4, 1, "head")
    assert column(out, "path") == LAYERS

    shown = cli("show", out, "--only", "head").stdout.splitlines()
    assert [line.split()[:3] for line in shown[2:5]] == [
        ["head", "input", "0"],
        ["head", "parameter", "0"],
        ["head", "output", "0"],
    ]
    assert shown[4].endswith("6/0")
    assert 'closest is "head"' in cli("show", out, "--only", "head,haed", code=2).stderr


def test_a_module_that_fails_keeps_its_traceback_and_its_run(cli, script, tmp_path):
    script("toy()(TOKENS)\nraise KeyError('mine')", "tool.py")
    done = cli("dump", "-m", "tool", code=1)
    assert "KeyError: 'mine'" in done.stderr
    (folder,) = (tmp_path / "opscope-runs").glob("*-dump-tool")
    assert column(folder, "round", path="") == [0]
    assert f"the newest is opscope-runs/{folder.name}" in cli("show", ".", code=2).stderr
    assert done.stdout.splitlines()[-1] == f"Next: opscope show opscope-runs/{folder.name}"


@pytest.mark.parametrize(
    ("options", "bare", "prefixed"), [((), 2, 1), (("--root", "student"), 1, 2)]
)
def test_several_roots(cli, script, out, options, bare, prefixed):
    name = script("""
teacher, student = toy(depth=2), toy(depth=1)
for _ in range(2):
    torch.nn.Tanh()(TOKENS)
    teacher.word_embedding(TOKENS)
    torch.nn.MSELoss()(teacher(TOKENS), student(TOKENS)).backward()
""")
    cli("dump", "-o", out, *options, name)
    paths = set(column(out, "path", round=1))
    assert paths == set(column(out, "path"))
    assert {"", "Toy", "Tanh", "MSELoss", "head", "Toy.head"} <= paths
    assert sum(path.startswith("blocks") for path in paths) == 5 * bare
    assert sum(path.startswith("Toy.blocks") for path in paths) == 5 * prefixed
    embedding = "word_embedding" if bare == 2 else "Toy.word_embedding"
    assert column(out, "call", path=embedding, round=1) == [0, 1]


def test_a_name_that_matches_nothing_fails_the_command(cli, script):
    name = script("""
def work(_):
    toy()(TOKENS)

with torch.multiprocessing.get_context("fork").Pool(1) as pool:  # Leaving it kills the worker.
    pool.map(work, [0])
""")
    done = cli("dump", "--only", "head,blocks.0.upp", name, code=2)
    assert done.stderr == 'opscope: "blocks.0.upp" matches no op; closest is "blocks.0.up"\n'


def test_after_kill_9_every_finished_round_is_there(cli, script, out):
    name = script("""
model = toy()
for _ in range(3):
    model(TOKENS)
model.head.register_forward_hook(lambda *_: os.kill(os.getpid(), 9))
model(TOKENS)
""")
    cli("dump", "--task", "all", "-o", out, name, code=137)
    assert sorted(set(column(out, "round", "tensors"))) == [0, 1, 2]
    assert torch.equal(opscope.load_run(out).tensor("", round=2), toy()(TOKENS))
    assert json.loads((out / "ranks" / "0.json").read_text())["status"] == "killed"
    assert pq.read_table(out / "rounds")["round"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_reaches_the_program(script, tmp_path, out, number):
    name = script("toy()(TOKENS)\nprint('ready', flush=True)\nimport time\ntime.sleep(100)")
    command = [sys.executable, "-m", "opscope", "dump", "-o", out, name]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as running:
        assert running.stdout.readline() == "ready\n"
        running.send_signal(number)
        rest = running.communicate(timeout=60)[0]  # The pipe closes only when both have ended.
    killed = number == signal.SIGKILL
    assert (running.returncode, "1 round" in rest) == (-9 if killed else 128 + number, not killed)
    assert column(out, "round", "rounds") == [0]


def test_workers_get_ranks_of_their_own(cli, script, out):
    cli("dump", "--task", "all", "--only", "head", "-o", out, script(SPAWNER))
    assert column(out, "rank") == [0, 1, 2]
    run = opscope.load_run(out)
    for rank in range(3):
        assert torch.equal(
            run.tensor("head", "parameter", round=rows(out)[3 * rank]["round"], rank=rank),
            toy().head.weight,
        )
    assert not list(out.rglob("*.arrows"))


def test_two_ranks_under_torchrun(script, tmp_path):
    name = script("""
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
import copy
dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
replicated, sharded, split = (toy(width=256) for _ in range(3))
for block in (*sharded.blocks, sharded):
    fully_shard(block, mesh=mesh)
for block in split.blocks:
    block.act.inplace = False
    parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
results = []
for model in (torch.nn.parallel.DistributedDataParallel(replicated), sharded, split):
    for _ in range(2):
        output = model(TOKENS if model is split else TOKENS[rank:rank + 1])
        output.square().sum().backward()
    gradients = [p.grad for p in model.parameters()]
    results.append([getattr(t, "to_local", t.clone)() for t in [output, *gradients]])
torch.save(results, f"{sys.argv[1]}-{rank}.pt")
dist.destroy_process_group()
""")

    def torchrun(*words):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        done = subprocess.run(
            [*launcher, *local, *words], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    torchrun(name, "plain")
    everything = ["--task=all", "--depth=kernel", "--backward", "--json"]
    done = torchrun("-m", "opscope", "dump", *everything, name, "dumped")
    out = Path(json.loads(done.stdout)["folder"])
    run = opscope.load_run(out)
    assert run.notices == []
    whole = toy(width=256)
    for rank in (0, 1):
        plain, dumped = (torch.load(tmp_path / f"{n}-{rank}.pt") for n in ("plain", "dumped"))
        for expected, got in zip(plain, dumped, strict=True):
            assert all(map(torch.equal, expected, got))
        for prefix, results in zip(("", "Toy.", "Toy_2."), plain, strict=True):
            assert torch.equal(run.tensor(f"{prefix}head", round=1, rank=rank), results[0])
            assert run.tensor(
                f"{prefix}blocks.0.norm", "output", 0, 1, None, "backward", 0, rank
            ).any()
        shard = run.tensor("Toy_2.blocks.0.up", "parameter", rank=rank)
        assert torch.equal(shard, whole.blocks[0].up.weight.chunk(2)[rank])
    notes = column(out, "note", "tensors", path="Toy_2.blocks.0.up", name="weight")
    assert set(notes) == {"shard of [512, 256]: Shard(dim=0)"}


def test_ranks_share_a_folder_but_not_with_an_earlier_launch(cli, script, out):
    name = script("toy()(TOKENS[: int(sys.argv[1])])")

    def launch(rank, batch, *options, code=0):
        variables = {"RANK": str(rank), "WORLD_SIZE": "2"}
        cli("dump", "--only", "head", "-o", out, *options, name, batch, env=variables, code=code)

    launch(1, 1)
    launch(0, 1)
    launch(1, 2, code=2)
    launch(1, 2, "--force")
    launch(0, 2, "--force")
    assert [(r["rank"], r["shape"][0]) for r in rows(out, role="output")] == [(0, 2), (1, 2)]


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_loaded_shell(cli, script, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    folder = cli("scripts").stdout.strip()
    assert f"source {folder}/load.sh" in cli().stdout
    (tmp_path / "own").mkdir()
    # One write, since several processes start at once and their prints would interleave.
    (tmp_path / "own" / "sitecustomize.py").write_text("import os; os.write(1, b'theirs ran\\n')")
    (tmp_path / "config.json").write_text('{"dump_enable": true, "exec_range": "all", "ids": "3"}')
    commands = f"""
set -eu
source {folder}/load.sh --fromat atb || echo "refused $?"
source {folder}/load.sh
source {folder}/load.sh --output="the dumps" --format atb
python {script(SPAWNER)}
python -c "import sys; print('light', 'torch' in sys.modules or 'pyarrow' in sys.modules)"
source {folder}/unload.sh
python {script("toy()(TOKENS)", "after.py")}
echo "path $PYTHONPATH $(env | grep -c OPSCOPE_DUMP)"
"""
    variables = {"PYTHONPATH": "own", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # The shell's own arguments must not reach a bare `source`.
    arguments = ["name", "unrelated"] if shell == "bash" else []
    done = subprocess.run(
        [shell, "-c", commands, *arguments],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert [line for line in lines if line != "theirs ran"] == [
        "refused 2",
        "light False",
        "path own 0",
    ]
    assert lines.count("theirs ran") >= 4

    run = tmp_path / "the dumps"
    assert [row["rank"] for row in rows(next((run / "opscope-runs").glob("2*")), "ops")] == [
        0,
        1,
        2,
    ]
    assert len(list(run.glob("opscope-runs/2*"))) == 1
    assert len(list(run.glob("atb_dump_data/data/0_*/*/3_Linear/after/outtensor0.bin"))) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dump"], "nothing to run"),
        (["dump", "missing.py"], "missing.py: no such script"),
        (["dump", "-m", "no_such_module"], 'no module "no_such_module"'),
        (["dump", "python", "script.py"], '"python" is not a script'),
        (["dump", "--dtype", "bf16", "script.py"], "--dtype is for --model"),
        (["dump", "--max-size", "big", "script.py"], '--max-size: "big" is not a size'),
        (["dump", "--task", "stats", "script.py"], 'closest is "statistics"'),
        (["dump", "-o", "script.py/run", "script.py"], "cannot write a run here"),
        (["dump", "-m", "json.nothing"], 'no module "json.nothing"'),
        (["dump", "start.sh"], "start.sh: not valid Python"),
        (["dump", "--bogus"], "--bogus"),
        (["show", "."], "not a run"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, script, words, message):
    script("")
    script("exec python -m server", "start.sh")
    done = cli(words[0], "--json", *words[1:], code=2)
    assert message in json.loads(done.stdout)["error"]
    assert done.stderr.count("\n") == 1


def test_the_path_that_accelerators_take_records_the_same(cli, script, tmp_path):
    name = script("""
model = toy(width=192)
for step in range(3):
    model(TOKENS).sum().backward()
    model.blocks[0].up.weight.data[5, 5] += step
""")
    tables = {}
    for isa in ("portable", "torch"):
        everything = ["--task=all", "--depth=kernel", "--backward", "--only=in:blocks.0.up"]
        cli("dump", *everything, "-o", isa, name, env={"OPSCOPE_ISA": isa})
        run = opscope.load_run(tmp_path / isa)
        assert run.manifest["hardware"]["isa"] == isa
        tables[isa] = [(row, stored(run, row)) for row in rows(run.folder)]
    for (native, values), (fallback, same) in zip(*tables.values(), strict=True):
        assert torch.equal(values, same)
        assert (native["checksum"], native["max"]) == (fallback["checksum"], fallback["max"])
        assert native["sketch"] == pytest.approx(fallback["sketch"], abs=1e-9)
    weights = column(tmp_path / "torch", "payload", "tensors", role="parameter", name="weight")
    assert weights[0] == weights[1] != weights[2]
    assert "use one of" in cli("dump", name, env={"OPSCOPE_ISA": "sse9"}, code=2).stderr
