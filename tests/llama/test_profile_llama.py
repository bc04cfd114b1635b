"""`opscope profile` on llama.cpp's own programs."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from gguf_models import llama_program, tiny_llama, write_gguf
from llama_programs import saved_tokens, saving, serving

import opscope

# The tokenizer has a token for each of these letters. From 32 on, products go to BLAS.
PROMPT = "abcd" * 10
HEADER = (
    "| node idx | op name | proc (nsec) | sync (nsec) | total (nsec) "
    "| op dims | op types | tensor name |"
)
# Random weights would otherwise write bytes that are no text.
LETTERS = "root ::= [a-z]{64}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    llama_program("llama-completion")
    folder = tmp_path_factory.mktemp("llama")
    return write_gguf(tiny_llama(folder), folder / "tiny.gguf")


def completion(model, *flags):
    program = llama_program("llama-completion")
    common = ["-n", "4", "--temp", "0", "--grammar", LETTERS, "-no-cnv"]
    return [program, "-m", str(model), "-p", PROMPT, *common, *(flags or ("-t", "1"))]


def plain(command, **variables):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, env=os.environ | variables, check=True, **options)


def assert_unchanged(saved, command):
    """The tokens, and every layer's keys and values, are bit for bit those of a plain run."""
    plain([*command, *saving(saved.with_name("plain"))])
    assert len(saved_tokens(saved)) > len(PROMPT)
    assert saved.read_bytes() == saved.with_name("plain").read_bytes()


def rounds_of(out):
    rows = opscope.load_run(out).table("rounds").to_pylist()
    return [row | json.loads(row["settings"]) for row in rows]


def stages_of(out):
    return [("warm-up" if r["warm_up"] else r["stage"], r["tokens"]) for r in rounds_of(out)]


def nodes_of(out, round):
    spans = opscope.load_run(out).table("spans").to_pylist()
    return [span for span in spans if span["round"] == round and span["state"] != "round"]


def cells_of(text):
    rows = [line for line in text.splitlines() if re.match(r"(ggml-profile:)?\| \d{4} ", line)]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def hiding(symbol, folder):
    """Return a launcher under which ggml-cpu calls its own `symbol`, whatever is preloaded."""
    original = Path(llama_program("llama-completion")).resolve().parents[1] / "lib/libggml-cpu.so"
    listed = plain(["readelf", "-W", "--dyn-syms", "--sections", original]).stdout
    found = re.search(rf"(\d+):.* {symbol}$", listed, re.MULTILINE)
    if found is None:
        pytest.skip(f"this ggml has no {symbol}")
    table = int(re.search(r"\.dynsym +DYNSYM +\w+ (\w+)", listed)[1], 16)
    content = bytearray(original.read_bytes())
    content[table + 24 * int(found[1]) + 5] = 3  # st_other = STV_PROTECTED
    (folder / "libggml-cpu.so").write_bytes(content)
    # The copy has the original's soname, so it is loaded in its place.
    script = 'export LD_PRELOAD="$LD_PRELOAD $0" LD_LIBRARY_PATH="$1"; shift; "$@"'
    return ["sh", "-c", script, folder / "libggml-cpu.so", original.parent]


def test_the_program_computes_the_same_bits(cli, model, out, tmp_path):
    command = completion(model, "-t", "2", "-ub", "32")
    cli("profile", "-o", out, "--", *command, *saving(tmp_path / "ours"))

    assert_unchanged(tmp_path / "ours", command)


def test_a_generation_is_profiled_node_by_node(cli, model, out):
    command = completion(model, "-t", "2", "-ub", "32")
    cli("profile", "-o", out, "--", *command)

    assert stages_of(out) == [("warm-up", 2), ("prefill", 32), ("prefill", 8), *[("decode", 1)] * 3]
    assert not opscope.load_run(out).notices

    # llama.cpp's own count of the graph's nodes.
    decode = nodes_of(out, 3)
    bench = [llama_program("llama-bench"), "-m", model, "-p", "0", "-n", "1", "-r", "1", "-t", "1"]
    assert f"graph nodes  = {len(decode)}\n" in plain([*bench, "-fa", "1", "-v"]).stderr
    assert [node["node"] for node in decode] == list(range(len(decode)))
    assert {n["kernel"] for n in decode if n["state"] == "fused"} == {"MUL"}
    assert {n["kernel"] for n in decode if n["state"] == "skipped"} <= {
        "VIEW",
        "RESHAPE",
        "PERMUTE",
    }
    timings = opscope.load_run(out).table("timings").to_pylist()
    assert [(row["op"], row["thread"]) for row in timings if row["round"] == 3] == [
        (node["op"], thread) for node in decode if node["state"] == "ran" for thread in (0, 1)
    ]

    products = [n for n in nodes_of(out, 1) if n["kernel"] == "MUL_MAT"]
    [up] = [node for node in products if node["path"] == "model.layers.1.mlp.up_proj"]
    assert (up["layer"], up["state"], up["flops"]) == ("model.layers.1", "ran", 2 * 64 * 128 * 32)
    assert up["input_shapes"] == [[64, 128, 1, 1], [64, 32, 1, 1]]
    has_blas = "BLAS" in plain([command[0], "--list-devices"]).stdout
    assert up["backend"] == ("BLAS" if has_blas else "cpu")
    assert all(node["end_ns"] > node["start_ns"] for node in products)


def test_the_library_alone_prints_the_table(cli, model):
    library = cli("scripts", "--ggml").stdout.strip()
    lines = plain(completion(model), LD_PRELOAD=library, GGML_GRAPH_PROFILE="stderr").stderr

    assert lines.splitlines().count(f"ggml-profile:{HEADER}") == 5
    first = cells_of(lines)[0]
    assert first[:2] + first[5:7] == [
        *("0000", "GET_ROWS"),
        *("64:260:1:1 x 2:1:1:1 ->     64:2:1:1", "f32 x i32 -> f32"),
    ]
    assert all(int(row[2]) + int(row[3]) == int(row[4]) for row in cells_of(lines))


def test_a_setting_of_0_names_no_file(cli, model, out, tmp_path):
    cli("profile", "-o", out, "--", *completion(model), env={"GGML_GRAPH_PROFILE": "0"})

    assert not (tmp_path / "0").exists()


def test_the_librarys_table_agrees_with_the_runs(cli, model, out, tmp_path):
    words = ["profile", "-o", out, "--table", "run.md", "--", *completion(model, "-t", "2")]
    cli(*words, env={"GGML_GRAPH_PROFILE": "own.md"})

    own, ours = ((tmp_path / name).read_text() for name in ("own.md", "run.md"))
    assert own.startswith(HEADER)
    assert [row[:5] for row in cells_of(own)] == [row[:5] for row in cells_of(ours)]


def test_hidden_hooks_fall_back_to_the_eval_callback(cli, model, out, tmp_path):
    hidden = hiding("ggml_cpu_extra_compute_forward", tmp_path)
    done = cli("profile", "-o", out, "--", *hidden, *completion(model), *saving(tmp_path / "ours"))

    assert "falling back to the eval callback" in done.stderr
    assert_unchanged(tmp_path / "ours", completion(model))
    ran = [node for node in nodes_of(out, 2) if node["state"] == "ran"]
    assert {node["backend"] for node in ran} == {"unseen"}
    assert sum(node["kernel"] == "MUL_MAT" and "proj" in node["path"] for node in ran) == 3 * 7


def test_the_fallback_still_calls_the_programs_own_callback(cli, model, out, tmp_path):
    (tmp_path / "text").write_text(PROMPT * 2)
    command = [llama_program("llama-imatrix"), "-m", model, "-f", tmp_path / "text"]
    command += ["-c", "16", "--chunks", "1", "-t", "1", "-o"]
    plain([*command, tmp_path / "plain.gguf"])
    cli("profile", "-o", out, "--", *command, "ours.gguf", env={"OPSCOPE_GGML_TIMING": "callback"})

    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
    assert {node["backend"] for node in nodes_of(out, 0) if node["state"] == "ran"} == {"unseen"}


def test_a_fused_kernel_without_a_hook_is_flagged(cli, model, out, tmp_path):
    hidden = hiding("ggml_compute_forward_rms_norm_mul_fused", tmp_path)
    done = cli("profile", "-o", out, "--", *hidden, *completion(model, "-t", "2"))

    assert 'RMS_NORM "norm-0" ran in a kernel that opscope has no hook for' in done.stderr
    nodes = nodes_of(out, 2)
    norms = [node["node"] for node in nodes if node["kernel"] == "RMS_NORM"]
    assert rounds_of(out)[2]["unexplained_nodes"] == norms
    assert [(nodes[n]["state"], nodes[n + 1]["state"]) for n in norms] == [("ran", "fused")] * 7


def test_selectors_choose_nodes_and_a_wrong_one_is_named(cli, model, out):
    only = ["--only", "model.layers.1.mlp@round=2", "--only", "lm_head/MUL_MAT", "--only", "lm_hed"]
    done = cli("profile", "-o", out, *only, "--", *completion(model), code=2)

    assert '"lm_hed" matches no op of this run; closest is "lm_head"' in done.stderr
    rows = opscope.load_run(out).table("timings").to_pylist()
    inside = [f"model.layers.1.mlp{name}" for name in ("", ".gate_proj", ".up_proj", ".down_proj")]
    assert {(row["path"], row["round"]) for row in rows} == {
        *((path, 2) for path in inside),
        *(("lm_head", round) for round in range(5)),
    }


def test_llama_bench_has_its_warm_up_marked_and_its_threads_set(cli, model, out):
    command = [llama_program("llama-bench"), "-m", model, "-p", "8", "-n", "2", "-r", "1"]
    done = cli("profile", "-o", out, "--threads", "1", "--", *command, "-t", "2")

    assert "--threads 1 replaces the program's -t 2" in done.stderr
    assert stages_of(out) == [("warm-up", 8), ("prefill", 8), ("warm-up", 1), *[("decode", 1)] * 2]
    assert {round["threads"] for round in rounds_of(out)} == {1}


def test_the_thread_count_follows_a_subcommand(cli, model, out, tmp_path):
    program = tmp_path / "llama"
    bench = llama_program("llama-bench")
    program.write_text(f'#!/bin/sh\n# libllama-bench\n[ "$1" = bench ] && shift && "{bench}" "$@"')
    program.chmod(0o755)
    flags = ["-m", model, "-p", "0", "-n", "1", "-r", "1"]
    cli("profile", "-o", out, "--threads", "3", "--", program, "bench", *flags)

    assert {round["threads"] for round in rounds_of(out)} == {3}


def test_a_model_in_place_of_a_program_gets_the_command(cli, model):
    assert f"-- llama-cli -m {model}" in cli("profile", model, code=2).stderr


def test_a_second_model_has_paths_of_its_own(cli, model, out, tmp_path):
    other = write_gguf(model.parent, tmp_path / "q8.gguf", "Q8_0")
    flags = ["-m", f"{model},{other}", "-p", "0", "-n", "1", "-r", "1", "-t", "1"]
    cli("profile", "-o", out, "--", llama_program("llama-bench"), *flags)

    heads = {n["path"]: n["input_dtypes"][0] for n in nodes_of(out, 1) if "lm_head" in n["path"]}
    assert heads == {"lm_head": "f32", "model2.lm_head": "q8_0"}


def test_llama_cli_is_profiled(cli, model, out):
    flags = ["-p", "a", "-n", "3", "-t", "1", "--grammar", LETTERS, "--single-turn"]
    cli("profile", "-o", out, "--", llama_program("llama-cli"), "-m", model, *flags)

    stages = [stage for stage, _ in stages_of(out) if stage != "warm-up"]
    assert stages == ["prefill", "decode", "decode"]


def test_a_server_decodes_two_sequences_at_once_until_ctrl_c(model, out):
    with serving(["profile", "-o", out], "-m", model, "-np", "2") as complete:
        complete(prompt=["abc", "defg"], n_predict=8, grammar=LETTERS)

    assert sum(tokens for stage, tokens in stages_of(out) if stage == "prefill") == 3 + 4
    assert [tokens for stage, tokens in stages_of(out) if stage == "decode"] == [2] * 7
