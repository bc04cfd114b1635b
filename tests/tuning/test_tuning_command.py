"""`opscope tune` and its data files. Most cases run in this process, which starts quickly."""

import json
import math
import random
import re
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from PIL import Image
from tuning_models import WORDS, bert, fake_clock, llama, resnet, save_with_tokenizer

import opscope
from opscope import InputError
from opscope.api.tunings.files import FileTuning
from opscope.inputs.hub import scored
from opscope.inputs.model_request import ModelRequest
from opscope.tuning.settings import Asked

_CHANCE = random.Random(0)
TEXTS = [" ".join(_CHANCE.choices(WORDS[5:], k=_CHANCE.randint(3, 8))) for _ in range(48)]
LABELS = [_CHANCE.randrange(2) for _ in TEXTS]
TSV = "sentence\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in zip(TEXTS, LABELS, strict=True))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"classifier": bert(), "encoder": bert("BertModel"), "lm": llama()}.items():
        save_with_tokenizer(model, folder / name)
    resnet().save_pretrained(folder / "resnet")
    return folder


@pytest.fixture
def tune(models, tmp_path, monkeypatch):
    fake_clock(monkeypatch)

    def run(model, name, content=None, inputs=(), label=None, metric=None, **asked):
        if content is not None:
            (tmp_path / name).write_text(content)
        request = ModelRequest(str(models / model), name and tmp_path / name)
        asked = Asked(**{"max_loss": 0.2} | asked)
        return FileTuning(request, inputs, label, metric, asked, tmp_path / "out", True).run()[0]

    return run


@torch.no_grad()
def predictions(model, folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    return np.array(
        [int(model(**tokenizer(t, return_tensors="pt")).logits.argmax()) for t in TEXTS]
    )


def test_from_a_table_to_a_model_that_other_commands_take(cli, models, tmp_path):
    (tmp_path / "dev.tsv").write_text(TSV)
    command = ("tune", models / "classifier", "--data", "dev.tsv", "-o", "tuned")
    report = json.loads(cli(*command, "--max-loss", "0.1", "--json").stdout)
    theirs = predictions(bert(), models / "classifier")
    ours = predictions(opscope.load_model(report["folder"]), tmp_path / "tuned")
    assert report["met_goal"]
    assert report["baseline"] == pytest.approx((theirs == LABELS).mean())
    assert report["score"] == pytest.approx((ours == LABELS).mean())
    assert report["evidence"]["overall"]["flips"] == (ours != theirs).sum()
    assert report["evidence"]["held_out"]["rows"] == 12
    assert not (tmp_path / "tuned" / "search.json").exists()

    assert "already holds a tuned model" in cli(*command, code=2).stderr
    compared = cli("diff", "--model", models / "classifier", "--candidate-model", "tuned", "--json")
    assert json.loads(compared.stdout)["verdict"] in ("rounding", "identical")
    assert "bert.encoder.layer.1" in cli("inspect", "tuned").stdout


def test_a_killed_search_resumes_and_a_missed_goal_exits_with_1(cli, models, tmp_path):
    (tmp_path / "dev.tsv").write_text(TSV)
    command = ["tune", str(models / "classifier"), "--data", "dev.tsv", "--max-loss", "-0.9"]
    with subprocess.Popen(
        [sys.executable, "-m", "opscope", *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("opscope: trial 1 "))
        process.send_signal(signal.SIGKILL)
    done = cli(*command, code=1)
    (folder,) = (tmp_path / "opscope-runs").iterdir()
    lines = done.stdout.splitlines()
    assert "resuming in" in done.stderr
    assert "trial 1 " not in done.stderr
    assert lines[0].startswith("Goal missed; this is the closest plan")
    assert any(re.fullmatch("before +self time +share +calls", line) for line in lines)
    assert lines[-1] == f"Next: opscope bench opscope-runs/{folder.name}"


def test_a_goal_that_is_no_number(cli):
    done = cli("tune", "anything", "--max-loss", "small", code=2)
    assert '--max-loss "small" is no number' in done.stderr


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_tables_of_other_kinds_with_labels_by_name(tune, models, tmp_path, suffix):
    rows = [
        {"review": text, "label": ["negative", "Positive"][label]}
        for text, label in zip(TEXTS, LABELS, strict=True)
    ]
    content = {
        "csv": "label;review\n" + "".join(f"{row['label']};{row['review']}\n" for row in rows),
        "jsonl": "\n".join(map(json.dumps, rows)),
    }
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "dev.parquet")
    report = tune("classifier", f"dev.{suffix}", content.get(suffix)).report
    expected = (predictions(bert(), models / "classifier") == LABELS).mean()
    assert (report["metric"], report["baseline"]) == ("accuracy", pytest.approx(expected))


def test_columns_can_be_named(tune):
    content = "id,words,truth\n" + "".join(f"{n},{TEXTS[n]},{LABELS[n]}\n" for n in range(8))
    assert tune("classifier", "a.csv", content, ["words"], "truth").report["metric"] == "accuracy"
    unlabelled = tune("classifier", "a.csv", content, ["words"]).report
    assert unlabelled["metric"] == "agreement"
    assert "name it with --label-column" in unlabelled["notes"][0]


@pytest.mark.parametrize(
    ("model", "file", "metric"),
    [("classifier", "a.txt", "agreement"), ("encoder", "a.txt", "cosine"), ("lm", None, "KL")],
)
def test_without_labels_the_original_is_the_reference(tune, model, file, metric):
    report = tune(model, file, file and "\n".join(TEXTS)).report
    assert report["metric"].startswith(metric)
    assert report["baseline"] == (0 if metric == "KL" else 1)


@torch.no_grad()
def test_running_text_is_scored_by_perplexity(tune, tmp_path):
    tuned = tune("lm", "a.txt", "\n".join(TEXTS), max_loss=0.01, relative=True)
    ids = [WORDS.index(word) for word in " ".join(TEXTS).split()]
    windows = torch.tensor(ids[: len(ids) // 32 * 32]).view(-1, 32)
    for model, key in ((llama(), "baseline"), (opscope.load_model(tmp_path / "out"), "score")):
        expected = math.exp(model(windows, labels=windows).loss)
        assert tuned.report[key] == pytest.approx(expected, rel=1e-4)
    assert tuned.report["loss"] == pytest.approx(
        tuned.report["score"] / tuned.report["baseline"] - 1
    )
    assert (tmp_path / "out" / "generation_config.json").is_file()


def test_a_sample_of_a_large_file_is_held_to_a_margin(tune, monkeypatch):
    monkeypatch.setattr(scored, "_TEXT_ROWS", 24)
    report = tune("classifier", "a.tsv", TSV).report
    assert report["data"] == "24 drawn from 48 rows of a.tsv"
    assert report["evidence"]["margin"] > 0


@torch.no_grad()
def test_pictures_with_labels(tune, tmp_path):
    for n in range(4):
        pixels = np.random.default_rng(n).integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
    content = "image,label\n" + "".join(f"{n}.png,{n}\n" for n in range(4))
    report = tune("resnet", "a.csv", content).report
    assert (report["metric"], report["evidence"]["overall"]["rows"]) == ("accuracy", 4)
    assert {op["choice"]["precision"] for op in report["ops"] if op["kind"] == "conv"} == {"int8"}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "a.tsv",
            "sentence\tlabel\nw1\t0\nw2\tneutral\n",
            {},
            'a.tsv:3: "label" is "neutral", which is no class of this model; '
            'write a number from 0 to 1, or "NEGATIVE" or "POSITIVE"',
        ),
        ("a.csv", "text,label\nw1,0\nw2,2\n", {}, 'a.csv:3: "label" is "2", which is no class'),
        ("a.jsonl", '{"text": "w1", "label": 0}\n{"text": "w2"}', {}, 'l:2: "label" is empty'),
        ("a.jsonl", '{"text": "w1", "label": 0}\n{"label": 1}', {}, 'l:2: "text" is empty'),
        ("a.csv", "label\n0\n1\n", {}, "a.csv:2: the row has a label but no input"),
        ("a.csv", "idx,label\n0,1\n1,0\n", {}, 'a.csv:2: there is no input, as "idx" holds only'),
        ("a.csv", "text,lable\nw1,0\n", {}, 'no column "label", but one "lable"'),
        ("a.csv", "text,gold\nw1,0\n", {"label": "gol"}, '"gol" is no column; closest is "gold"'),
        ("a.txt", "w1\n", {"metric": "accuracy"}, "needs a classifier and a column of labels"),
        ("a.txt", "w1\n", {"metric": "perplexity"}, "perplexity needs a language model"),
    ],
)
def test_bad_data_names_the_row_and_the_fix(tune, name, content, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tune("classifier", name, content, **options)
