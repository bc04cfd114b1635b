import itertools
import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import opscope
from opscope.api.benches import benching
from opscope.api.benches.instance import load_work
from opscope.inputs.model_request import ModelRequest
from opscope.tuning.bench import fleet
from opscope.tuning.bench.instance import Pace, Work, measure
from opscope.tuning.bench.results import read_results
from opscope.tuning.bench.topology import Cpu, splits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes")

SAMPLE = Path(__file__).parent / "samples" / "bench.json"
# An instance without torch. Those after the first do as the settings say, once they are timed.
INSTANCE = """
import itertools, os, pathlib, signal, time
from opscope.errors import InputError
from opscope.tuning.bench.instance import Work, serve

def load(settings, threads):
    first = pathlib.Path(settings["folder"], "first")
    fate = settings["fate"] if first.exists() else None
    first.touch()
    calls = itertools.count()

    def call():
        time.sleep(0.001)
        if fate and next(calls) == 2:
            if fate == "refuses":
                raise InputError("rows.csv:3: bad")
            if fate == "raises":
                raise MemoryError("no room")
            os.kill(os.getpid(), getattr(signal, fate))

    return Work([call], [4], "naps")

serve(load)
"""


def run_fleet(folder, fate=None):
    cpus = sorted(os.sched_getaffinity(0))
    settings = {"precision": "fp32", "folder": str(folder), "fate": fate}
    placement = [cpus[:1], cpus[-1:]]
    command = [sys.executable, "-c", INSTANCE]
    return placement, fleet.run_fleet(command, settings, placement, Pace(1, 0, 5))


def test_timing_by_the_clock_ends_with_a_whole_pass():
    work = Work([lambda: None] * 3, [1, 2, 3], "")
    found = measure(work, Pace(0, 4, None), clock=itertools.count().__next__)
    assert found == {"rows_per_s": 2.0, "latencies_s": [1] * 6}
    assert len(measure(work, Pace(0, 4, 7), itertools.count().__next__)["latencies_s"]) == 7


def test_instances_are_pinned_and_add_up(tmp_path):
    placement, found = run_fleet(tmp_path)
    assert [instance.cpus for instance in found.by_instance] == placement
    assert found.rows_per_s == sum(instance.rows_per_s for instance in found.by_instance)
    assert found.calls == 10
    assert 1 <= found.p50_ms <= found.p99_ms


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("SIGKILL", r"instance 1 \(CPUs \d+\) was killed"),
        ("SIGTERM", r"instance 1 .* died \(Terminated\)"),
        ("raises", "instance 1 .* ended with code 1: MemoryError: no room"),
        ("refuses", "^rows.csv:3: bad$"),
    ],
)
def test_a_dead_instance_is_an_error(tmp_path, fate, message):
    with pytest.raises(opscope.InputError, match=message):
        run_fleet(tmp_path, fate)


def test_a_stalled_instance_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "_MARGIN_S", 3)
    with pytest.raises(opscope.InputError, match=r"instance 1 .* gave no answer"):
        run_fleet(tmp_path, "SIGSTOP")


def test_instances_that_would_not_fit_are_not_started(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "free_host_bytes", lambda: 1000)
    with pytest.raises(opscope.InputError, match=r"2 instances of .* give --instances 1 or fewer"):
        run_fleet(tmp_path)


@pytest.fixture
def model(tmp_path):
    import transformers as tf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "film"]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = tf.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    tf.BertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    tf.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(tmp_path / "model")
    (tmp_path / "rows.txt").write_text("a film\nfilm\na film a film\n")
    return "model"


def test_a_model_in_both_precisions_as_conf_yaml_says(cli, tmp_path, model):
    (tmp_path / "conf.yaml").write_text(
        "evaluation:\n  performance:\n    warmup: 1\n    iteration: 7\n"
        "    configs: {cores_per_instance: 1, num_of_instance: 1}\n"
    )
    words = ["bench", model, "--config", "conf.yaml", "--data", "rows.txt", "--batch-size", 2]
    done = cli(*words, "-o", "a", "--json")
    results = json.loads(done.stdout)
    found = [
        (m["precision"], m["instances"], m["cores"], m["calls"]) for m in results["measurements"]
    ]
    assert found == [("fp32", 1, 1, 7), ("int8", 1, 1, 7)]
    assert all(m["input"] == "3 rows of rows.txt" for m in results["measurements"])
    assert all(m["memory_bytes"] > 10**7 for m in results["measurements"])
    assert results["machine"]["threads"] == len(os.sched_getaffinity(0))
    assert "add --force" in cli(*words, "-o", "a", code=2).stderr
    (tmp_path / "b.json").write_text(done.stdout)
    assert opscope.diff(tmp_path / "a", tmp_path / "b.json").verdict == "same"


def test_fp32_is_of_the_class_that_was_tuned(tmp_path, model):
    import torch
    import transformers as tf

    bare = tf.BertModel.from_pretrained(tmp_path / model)
    opscope.tune(bare, [torch.tensor([[2, 5, 6, 3]])]).save(tmp_path / "tuned")
    request = {"name": str(tmp_path / "tuned")}
    settings = {"precision": "fp32", "batch_size": 1, "source": str(tmp_path / model)}
    with torch.no_grad():  # Which also undoes the instance's own switch.
        work = load_work(settings | {"request": request}, torch.get_num_threads())
        assert "last_hidden_state" in work.calls[0]()


def test_a_sweep_passes_over_what_does_not_fit_and_keeps_what_it_has(tmp_path, monkeypatch):
    [sample, _] = read_results(SAMPLE).measurements
    outcomes = [fleet.NoRoomError("no room"), sample, fleet.InstanceLostError("instance 0 died")]
    monkeypatch.setattr(benching, "run_fleet", Mock(side_effect=outcomes))
    cpus = [Cpu(0, 0, number, number) for number in range(2)]
    file = tmp_path / "bench.json"
    with pytest.raises(opscope.InputError, match=r"instance 0 died\. What was measured is in"):
        benching.bench(ModelRequest("model"), cpus, splits(cpus), Pace(0, 1, None), 1, file)
    assert read_results(file).measurements == [sample]
    assert "Not measured: FP32, 2 x 1 cores: no room." in read_results(file).notices


def test_bad_options(cli):
    for words, message in {
        ("--instances", 100_000): "give at most",
        ("--sweep", "--cores", 1): "--sweep chooses",
        ("--seconds", "nan"): "give a time above 0",
        ("-o", SAMPLE / "inside.json"): "cannot be written",
    }.items():
        assert message in cli("bench", "model", *words, code=2).stderr


def changed(tmp_path, change):
    results = json.loads(SAMPLE.read_text())
    change(results)
    (tmp_path / "other.json").write_text(json.dumps(results, indent=1))
    return tmp_path / "other.json"


def test_one_machine_against_another(cli, tmp_path):
    def upgrade(results):
        results["machine"]["cpu"] = "A newer one"
        for each in results["measurements"]:
            each["rows_per_s"] *= {"fp32": 1.36, "int8": 1.42}[each["precision"]]
            each["instances"] *= 2

    other = changed(tmp_path, upgrade)
    lines = cli("diff", SAMPLE, other).stdout.splitlines()
    assert lines[0].startswith("faster: in INT8, the candidate has 1.42x")
    assert lines[2].startswith("Candidate: A newer one")
    gains = [line.split()[9:11] for line in lines if line.startswith(("FP32", "INT8"))]
    assert gains == [["+36%", "-32%"], ["+42%", "-29%"]]
    assert opscope.diff(other, SAMPLE).verdict == "slower"


def test_unlike_work_is_pointed_out(tmp_path):
    found = opscope.diff(SAMPLE, changed(tmp_path, lambda results: results.update(batch_size=8)))
    assert found.notices == ['The batch size differs: "1" against "8".']


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda results: results.update(format_version=2), "version 2.* upgrade opscope"),
        (lambda results: results.pop("machine"), '"machine" is missing'),
        (
            lambda results: results["measurements"][0].update(rows_per_s=0),
            r':\d+: "rows_per_s" is 0',
        ),
    ],
)
def test_damaged_or_newer_results_are_refused(tmp_path, change, message):
    with pytest.raises(opscope.InputError, match=message):
        opscope.diff(SAMPLE, changed(tmp_path, change))
