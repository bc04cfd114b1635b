"""The JSON config's meaning on a running model, and editing it meanwhile."""

import json
import time

import pytest
from models import LAYERS, TOKENS, column, payload_bytes, rows, toy

import opscope

BLOCK = ["blocks.0", *(f"blocks.0.{name}" for name in ("norm", "up", "act", "down"))]


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.json"


def enable(config, **settings):
    config.write_text(json.dumps({"dump_enable": True, "exec_range": "all", **settings}))


def run(out, config, rounds=1):
    model = toy()
    with opscope.dump(model, out, config=config):
        for _ in range(rounds):
            model(TOKENS)


def test_the_defaults_are_the_layers_tensors_in_round_0(out, config):
    config.write_text('{"dump_enable": true}')
    run(out, config, rounds=3)
    assert [(row["path"], row["round"]) for row in rows(out, "ops")] == [(p, 0) for p in LAYERS]
    assert opscope.load_run(out).tensor("head").shape == (2, 3, 20)


@pytest.mark.parametrize(
    ("settings", "paths"),
    [
        ({"ids": "0,2_1"}, ["word_embedding", "blocks.1.up"]),
        ({"op_name": "WORD", "ids": "3"}, ["word_embedding", "head"]),
        ({"paths": "*.act"}, ["blocks.0.act", "blocks.1.act"]),
        ({"device": "0,1", "rank": "0"}, LAYERS),
        ({"exec_range": "none"}, []),
        ({"dump_enable": False}, []),
    ],
)
def test_selection(out, config, settings, paths):
    enable(config, **settings)
    run(out, config)
    assert column(out, "path") == paths
    assert opscope.load_run(out).notices == []


@pytest.mark.parametrize("level", [0, 1, 2])
def test_save_child_goes_down_to_kernels_and_filter_level_2_drops_their_bytes(out, config, level):
    enable(config, ids="1", save_child=True, filter_level=level)
    run(out, config)
    assert column(out, "path", kernel=None) == BLOCK
    assert set(column(out, "path")) == set(BLOCK)
    stored = {(row["kernel"] is not None, row["payload"] is not None) for row in rows(out)}
    assert stored == {(False, True), (True, level < 2)}


def test_exec_range_takes_several_pairs(out, config):
    enable(config, exec_range="1,2,5,6", task="statistics")
    run(out, config, rounds=8)
    assert column(out, "round", path="head") == [1, 2, 5, 6]
    assert payload_bytes(out) == 0


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"paths": "blocks.0.upp"}, '"blocks.0.upp" matches no op; closest is "blocks.0.up"'),
        ({"ids": "2_9_1"}, 'the closest id is "2_1", which is "blocks.1.up"'),
        ({"device": "3"}, 'device "3" matches no op; this process uses cpu'),
        ({"rank": "2"}, "rank matches no process; the last rank is 0"),
    ],
)
def test_a_config_that_matches_nothing_says_so_at_once(out, config, capsys, settings, notice):
    enable(config, **settings)
    model = toy()
    with opscope.dump(model, out, config=config):
        model(TOKENS)
        assert notice in capsys.readouterr().err
        model(TOKENS)
    assert notice not in capsys.readouterr().err


def test_edits_apply_from_the_next_round_and_never_within_one(out, config, capsys):
    model = toy()
    edits = {
        1: lambda: enable(config, task="statistics"),
        2: lambda: enable(config, ids="3"),
        3: lambda: config.write_text('{"dump_enable": tr'),
        5: lambda: enable(config, ids="3", dump_enable=False),
    }
    model.blocks[0].register_forward_hook(lambda *_: (edits.get(round, int)(), None)[1])
    with opscope.dump(model, out, config=config):
        for round in range(7):  # noqa: B007
            model(TOKENS)

    assert [(row["round"], row["path"]) for row in rows(out, "ops")] == [
        *((2, path) for path in LAYERS),
        *((round, "head") for round in (3, 4, 5)),
    ]
    said = capsys.readouterr().err
    assert said.count("dumping has begun") == said.count("the last good settings stay") == 1


def test_an_idle_server_says_that_dumping_has_begun(out, config, capsys):
    model, said = toy(), ""
    with opscope.dump(model, out, config=config):
        model(TOKENS)
        enable(config)
        deadline = time.monotonic() + 30
        while "dumping has begun" not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capsys.readouterr().err
    assert "dumping has begun" in said


def test_enabling_too_late_for_the_default_range_is_explained(out, config):
    model = toy()
    with opscope.dump(model, out, config=config):
        model(TOKENS)
        config.write_text('{"dump_enable": true}')
        model(TOKENS)
    assert "exec_range is already past" in opscope.load_run(out).notices[0]


def test_a_model_whose_root_never_runs_still_follows_the_config(out, config):
    model = toy()
    with opscope.dump(model, out, config=config):
        model.word_embedding(TOKENS)
        enable(config)
        model.word_embedding(TOKENS)
    assert [(row["round"], row["execution"]) for row in rows(out, "ops")] == [(1, 1)]


def test_a_wrong_config_is_refused_at_the_start(out, config):
    enable(config, tsak="all")
    with pytest.raises(opscope.InputError, match='"tsak" is no key; closest is "task"'):
        run(out, config)
    assert not out.exists()


def test_arguments_that_the_config_overrules_are_named(out, config):
    enable(config)
    with opscope.dump(toy(), out, depth="kernel", config=config):
        pass
    assert "the given depth will not apply" in opscope.load_run(out).notices[0]


def test_each_edit_is_judged_anew(out, config, capsys):
    model = toy()
    with opscope.dump(model, out, config=config):
        for ids in ("9_9", "3", "9_9"):
            enable(config, ids=ids)
            model(TOKENS), model(TOKENS)
    assert capsys.readouterr().err.count("matches no op") == 2


def test_a_range_that_is_never_reached_is_explained(out, config):
    enable(config, exec_range="5,6")
    run(out, config, rounds=3)
    assert opscope.load_run(out).notices == [
        "exec_range was never reached: no op ran more than 3 times"
    ]
