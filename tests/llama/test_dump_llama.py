"""`opscope dump` on llama.cpp's own programs, and its diff against Hugging Face's model."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers as hf
from gguf_models import llama_program, tiny_llama, write_gguf
from llama_programs import saved_tokens, saving, serving
from models import column, rows

import opscope

PROMPT = "a quick brown fox jumps"
# A model with random weights writes bytes that are no text, unless it is held to letters.
GREEDY = ["-t", "1", "--temp", "0", "-c", "512", "--grammar", "root ::= [a-z]{400}"]
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    llama_program("llama-completion")
    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def gguf(folder):
    return write_gguf(folder, folder.parent / "tiny.gguf")


def completion(file, *more, tokens=3):
    program = llama_program("llama-completion")
    return [program, "-m", file, "-p", PROMPT, "-n", tokens, "-no-cnv", *GREEDY, *more]


@pytest.fixture
def record(cli, out):
    def run(file, *more, options=("--task", "tensor"), code=0):
        done = cli(
            "dump", *options, "-o", out, "--force", "--", *completion(file, *more), code=code
        )
        return done if code else out

    return run


def token_ids(out):
    return [json.loads(text)["token_ids"] for text in column(out, "settings", "rounds")]


def test_the_run_holds_what_hugging_face_computes(cli, out, folder, model, gguf):
    command = [llama_program("llama-cli"), "-m", gguf, "-p", PROMPT, "-n", "3", "-st", *GREEDY]
    cli("dump", "--task", "tensor", "--depth", "kernel", "-o", out, "--", *command)

    prompt, *steps = token_ids(out)  # Neither the warm-up nor the probe of the cache is there.
    assert PROMPT in hf.AutoTokenizer.from_pretrained(folder).decode(prompt)
    assert column(out, "stage", "rounds") == ["prefill", "decode", "decode"]
    with opscope.dump(model, out.with_name("hf"), task="tensor"), torch.no_grad():
        model(torch.tensor([prompt + steps[0] + steps[1]]))
    ours, theirs = opscope.load_run(out.with_name("hf")), opscope.load_run(out)
    for path in ("model.layers.1.self_attn.k_proj", "model.layers.2", "lm_head"):
        expected = ours.tensor(path)[:, -1:]
        torch.testing.assert_close(theirs.tensor(path, round=2), expected, atol=0.02, rtol=0)
    path = "model.layers.0.self_attn.q_proj"
    assert torch.equal(theirs.tensor(path, role="parameter"), model.get_submodule(path).weight)
    assert torch.equal(theirs.tensor(DOWN, kernel="MUL_MAT"), theirs.tensor(DOWN)[0])
    ids = {row["path"]: row["id"] for row in rows(out.with_name("hf"), "ops")}
    assert all(row["id"] == ids[row["path"]] for row in rows(out, "ops", kernel=None))


@pytest.mark.parametrize("depth", ["module", "kernel"])
def test_the_program_computes_the_same_bits(record, gguf, tmp_path, depth):
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    out = record(gguf, *saving(ours), options=["--depth", depth])
    command = map(str, completion(gguf, *saving(plain)))
    subprocess.run(list(command), check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert ours.read_bytes() == plain.read_bytes()
    assert [token for step in token_ids(out) for token in step] == saved_tokens(plain)


def test_depth_and_selectors(record, gguf):
    out = record(gguf, options=["--depth", "layer"])
    layers = ["model.embed_tokens", *(f"model.layers.{n}" for n in range(3)), "model.norm"]
    assert column(out, "path", round=0) == [*layers, "lm_head"]
    assert "mlp.up_proj.weight" in column(out, "name", "tensors", path="model.layers.1")
    assert set(column(out, "payload", "tensors", dtype="float32")) == {None}

    record(gguf, options=["--only", f"{DOWN}@round=1,model.layers.0.self_attn/ROPE#1@round=2"])
    assert [(r["path"], r["kernel"], r["call"], r["round"]) for r in rows(out, "ops")] == [
        (DOWN, None, 0, 1),
        ("model.layers.0.self_attn", "ROPE", 1, 2),
    ]
    done = record(gguf, options=["--only", "model.layers.1.mpl"], code=2)
    assert 'closest is "model.layers.1.mlp"' in done.stderr


@pytest.mark.parametrize("option", [["--backward"], ["--until-nan"], ["--config", "c.json"]])
def test_options_for_pytorch_are_refused(cli, out, option):
    done = cli("dump", *option, "-o", out, "--", "llama-cli", code=2)
    assert f"{option[0]} is for PyTorch" in done.stderr
    assert not out.exists()


def test_the_size_cap_stops_the_recording_alone(cli, out, gguf, tmp_path):
    options = ["--task", "tensor", "--max-size", "1.5MB", "-o", out]
    done = cli("dump", *options, "--", *completion(gguf, *saving(tmp_path / "all"), tokens=100))
    assert "size cap of 1.5" in done.stderr
    assert 0 < len(token_ids(out)) < 100
    assert len(saved_tokens(tmp_path / "all")) == len(PROMPT) + 99  # The last is never decoded.


def test_the_programs_own_callback_still_runs(cli, out, gguf, tmp_path):
    (tmp_path / "text").write_text(PROMPT * 8)
    command = [llama_program("llama-imatrix"), "-m", gguf, "-f", "text", "-c", "64", "-t", "1"]
    cli("dump", "-o", out, "--", *command, "-o", "watched.gguf")
    subprocess.run([*command, "-o", "plain.gguf"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "watched.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
    assert rows(out, path=DOWN)


def test_an_interrupted_program_leaves_a_run(out, gguf, model):
    command = completion(gguf, "--context-shift", "--grammar", "root ::= [a-z]+", tokens=-1)
    command.append("--ignore-eos")  # So it never ends by itself.
    words = [sys.executable, "-m", "opscope", "dump", "-o", out, "--", *command]
    with subprocess.Popen(list(map(str, words)), start_new_session=True) as process:
        while not list(out.glob("rounds/*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert token_ids(out)
    assert opscope.diff(model, out).verdict != "fault"


def test_a_cache_that_a_server_restores_is_no_fault(out, gguf, model):
    first, other = "abcdefgh" * 4, "zyxwvuts" * 8
    with serving(["dump", "--task", "tensor", "-o", out], "-m", gguf, "-np", "1") as complete:
        answers = [
            complete(prompt=prompt, n_predict=1, grammar="root ::= [a-z]{9}")
            for prompt in (first, other, first + "more")
        ]
    assert answers[2]["timings"]["cache_n"] == len(first)

    found = opscope.diff(model, out)
    assert found.verdict != "fault"
    assert "round 2 mixes several sequences, or continues a cache" in found.notices[-1]


def test_a_draft_of_the_same_shapes_lends_no_weights(out, folder, gguf, model, tmp_path):
    draft = write_gguf(folder, tmp_path / "draft.gguf", damage={f"{DOWN}.weight": np.negative})
    flags = ["-m", gguf, "-md", draft, "-np", "1", "--spec-type", "draft-simple"]
    with serving(["dump", "--task", "tensor", "-o", out], *flags) as complete:
        complete(prompt=PROMPT, n_predict=4, grammar="root ::= [a-z]{9}")

    run = opscope.load_run(out)
    assert torch.equal(run.tensor(DOWN, role="parameter"), model.get_submodule(DOWN).weight)
    assert run.notices == [
        "draft.gguf is a second model, and is not recorded; the run is of tiny.gguf"
    ]
    assert opscope.diff(model, out).verdict == "rounding"


def test_another_architecture_has_ggmls_names(record, folder, model, tmp_path):
    out = record(write_gguf(folder, tmp_path / "m.gguf", model_type="granite"))
    assert {"token_embd", "blk.1", "blk.1.ffn_down", "output"} <= set(column(out, "path"))
    assert '"granite" model has no name map' in opscope.load_run(out).notices[0]
    with pytest.raises(opscope.InputError, match='has "token_embd", and the model does not'):
        opscope.diff(model, out)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("F32", ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]),
        ("F16", ["-b", "8", "-ub", "8"]),
        ("Q8_0", ["-ctk", "q8_0", "-ctv", "q8_0"]),
        ("Q4_0", []),
    ],
)
def test_a_clean_file_is_rounding(record, folder, model, tmp_path, kind, more):
    found = opscope.diff(model, record(write_gguf(folder, tmp_path / "m.gguf", kind), *more))
    assert found.verdict == "rounding"
    assert any(row.path == "lm_head" and row.own_error for row in found.rows)


def test_long_sums_in_float16_are_rounding(record, gguf, model):
    out = record(gguf, "-c", "1024", "-p", "alpha beta x " * 70)
    assert opscope.diff(model, out).verdict == "rounding"


def zeroed_row(weight):
    weight[5] = 0
    return weight


@pytest.mark.parametrize(
    ("kind", "change", "culprit", "cause"),
    [
        ("Q4_0", {"damage": {f"{DOWN}.weight": lambda w: w * 1.05}}, DOWN, "times 1.0"),
        ("Q4_0", {"damage": {f"{DOWN}.weight": zeroed_row}}, DOWN, "1 of its rows"),
        ("F16", {"damage": {f"{DOWN}.weight": np.fliplr}}, DOWN, "another order"),
        ("Q8_0", {"rms_norm_eps": 1e-5}, "model.layers.0.input_layernorm", "1e-05, not 1e-06"),
        ("Q4_0", {"rope_theta": 2e4}, "model.layers.0.self_attn", "rope_theta is 20000.0"),
    ],
)
def test_damage_is_traced(record, folder, model, tmp_path, kind, change, culprit, cause):
    found = opscope.diff(model, record(write_gguf(folder, tmp_path / "m.gguf", kind, **change)))
    assert (found.verdict, found.culprit) == ("fault", culprit)
    assert cause in found.cause


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_relatives(record, tmp_path, family):
    folder = tiny_llama(tmp_path / family, family, tie_word_embeddings=True)
    out = record(write_gguf(folder, tmp_path / "m.gguf", "Q8_0"))
    assert opscope.diff(folder, out).verdict == "rounding"


def test_against_a_stored_generation(record, folder, model, tmp_path):
    out, ours = record(write_gguf(folder, tmp_path / "m.gguf", "Q8_0")), tmp_path / "hf"
    with opscope.dump(model, ours):
        model.generate(torch.tensor(token_ids(out)[:1]), max_new_tokens=3)
    assert opscope.diff(ours, out, replay=model).verdict == "rounding"
    found = opscope.diff(ours, record(tmp_path / "m.gguf", options=[]))
    assert found.verdict == "rounding"
    assert "was rerun as --replay would" in found.notices[0]

    damage = {f"{DOWN}.weight": lambda w: w * 1.05}
    record(write_gguf(folder, tmp_path / "m.gguf", "Q8_0", damage), options=[])
    assert opscope.diff(ours, out).culprit == DOWN


def test_the_command_takes_a_model_for_a_reference(cli, record, folder, tmp_path):
    damage = {"model.layers.2.self_attn.k_proj.weight": lambda w: w * 1.05}
    out = record(write_gguf(folder, tmp_path / "m.gguf", "Q8_0", damage), options=[])
    answer = json.loads(cli("diff", folder, out, "--json", code=1).stdout)
    assert answer["culprit"] == "model.layers.2.self_attn.k_proj"
    done = cli("diff", "--model", folder, out, "--generate", "2", code=2)
    assert "--generate cannot apply" in done.stderr
