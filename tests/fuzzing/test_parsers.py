"""What holds for every parser: damage is an `InputError`, and the way of saving changes nothing."""

import contextlib
import json

import pytest
from fuzzing.damage import damaged
from fuzzing.targets import TARGETS
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope import InputError
from opscope.api.runs import open_store

TYPED_FILES = (
    *("dump-config", "rules", "conf", "names", "hf-config", "cluster", "compute-times"),
    *("data-csv", "data-jsonl", "aicb", "simai", "atb-csv", "msprobe"),
)
SAVED_BY = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "Excel for Mac": lambda text: text.replace("\n", "\r").rstrip().encode(),
    "a chat": lambda text: f"```text{text}```\n\n".encode(),
}


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_sample_gives_a_result_or_a_message(name, tmp_path):
    target = TARGETS[name]
    assert target.result(target.sample, tmp_path)

    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(st.randoms(use_true_random=True), st.integers(1, 3))
    def check(chance, changes):
        content = target.sample
        for _ in range(changes):
            content = damaged(content, chance)
        with contextlib.suppress(InputError):
            target.result(content, tmp_path)

    check()


@pytest.mark.parametrize("name", TYPED_FILES)
def test_it_does_not_matter_which_program_saved_a_file(name, tmp_path):
    target = TARGETS[name]
    text = f"\n{target.sample.decode()}"  # A fence takes the first line, and moves no other.
    expected = repr(target.result(text.encode(), tmp_path))
    for program, save in SAVED_BY.items():
        assert repr(target.result(save(text), tmp_path)) == expected, program


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("aicb", ",step,", ",STEP,"),
        ("aicb", "overlap", "Overlap"),
        ("names", '"pooler": "head"', '" pooler": "head\N{NO-BREAK SPACE}"'),
        ("names", '"1.10"', "1.10"),
        ("hf-config", '"hidden_size": 64', '"hidden_size": "64"'),
    ],
)
def test_another_spelling_means_the_same(name, old, new, tmp_path):
    target = TARGETS[name]
    assert old.encode() in target.sample
    respelt = target.result(target.sample.replace(old.encode(), new.encode()), tmp_path)
    assert repr(respelt).lower() == repr(target.result(target.sample, tmp_path)).lower()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("hf-config", '"vocab_size"', '"hidden_size"', '15: "hidden_size" is given twice'),
        ("data-jsonl", "again", r"again \ud83d", r'3: "text" is .* has \\ud83d, which is half'),
        ("cluster", "lab", r'"\ud83d"', r'3: "name" is .* has \\ud83d, which is half'),
        ("comm-journal", '"ranks":[0,1]', '"ranks":1', "2: damaged .* ranks"),
        ("comm-journal", '"label":"default_pg"', '"label":{}', "2: damaged .* label"),
        ("comm-journal", '"bytes":512', f'"bytes":{2**63}', "3: damaged .* out of range"),
        ("comm-journal", '"entries":[0]', '"entries":[-5]', "4: damaged .-5 is out of range"),
    ],
)
def test_what_was_once_misread_or_a_crash_names_its_line(name, old, new, message, tmp_path):
    target = TARGETS[name]
    with pytest.raises(InputError, match=f"{target.file}:{message}"):
        target.result(target.sample.replace(old.encode(), new.encode()), tmp_path)


def test_an_emoji_that_is_escaped_as_in_json_is_whole_in_yaml(tmp_path):
    assert TARGETS["yaml"].result(rb'a: "\ud83d\ude00"', tmp_path) == {"a": "\N{GRINNING FACE}"}


@pytest.mark.parametrize("fields", [{"command": [1]}, {"command": 1}, {"hardware": [1]}])
def test_a_manifests_field_of_the_wrong_type_is_left_out_or_refused(fields, tmp_path):
    target = TARGETS["salvage-manifest"]
    target.result(json.dumps(json.loads(target.sample) | fields).encode(), tmp_path)
    [key], store = fields, open_store(tmp_path, salvage=True)
    assert not store.manifest[key]
    assert f'"{key}" is damaged' in store.notices()[0]
    with pytest.raises(InputError, match=f'"{key}" is damaged'):
        open_store(tmp_path)


def test_a_damaged_spool_leaves_a_run_that_says_so(tmp_path):
    target = TARGETS["ggml-spool"]
    empty_round = b"\2\0\0\0\0\0\0\0"
    _, notices = target.result(target.sample + empty_round, tmp_path)
    assert notices[0].startswith("later rounds were lost, as 77.spool is damaged")


def test_a_weight_that_is_out_of_its_place_keeps_ggmls_name(tmp_path):
    target = TARGETS["ggml-graph"]
    assert "model.layers.0.self_attn.q_proj" in target.result(target.sample, tmp_path)
    assert "blk.0.output" in target.result(target.sample + b" blk.0.output.weight", tmp_path)
