import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.errors import InputError
from opscope.ops.ranges import Ranges
from opscope.ops.selector import Selector
from opscope.values.config import DISABLED, read_config
from opscope.values.settings import Settings


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_text(text, name="config.json", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_config(Path(name))


def config(**keys):
    return from_text(json.dumps(keys, indent=1))


def test_defaults():
    expected = Settings(enabled=False, task="tensor", depth="layer", executions=Ranges(((0, 0),)))
    assert config() == expected
    assert config(ids="", op_name="", paths="", device="", rank=[], depth=None) == expected
    assert not DISABLED.enabled


def test_every_key():
    assert config(
        task="all",
        dump_enable=True,
        exec_range="1,2,5,6",
        ids="0,2_1",
        op_name="Word",
        paths="lm_head",
        save_child=True,
        device="0,cuda:1",
        rank="0,2",
        filter_level=2,
        backward=True,
        depth="module",
    ) == Settings(
        enabled=True,
        task="all",
        depth="module",
        selectors=(
            Selector("0", id="0"),
            Selector("2_1", id="2_1"),
            Selector("Word", name_prefix="word"),
            Selector("lm_head", path="lm_head"),
        ),
        with_children=True,
        backward=True,
        executions=Ranges(((1, 2), (5, 6))),
        ranks=Ranges(((0, 0), (2, 2))),
        devices=("0", "cuda:1"),
        filter_level=2,
    )


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ({"exec_range": " ALL"}, "executions", None),
        ({"exec_range": "none"}, "executions", Ranges(())),
        ({"exec_range": [1, 3]}, "executions", Ranges(((1, 3),))),
        ({"exec_range": "1\uff0c3"}, "executions", Ranges(((1, 3),))),
        ({"ids": 2}, "selectors", (Selector("2", id="2"),)),
        ({"ids": "2"}, "depth", "module"),
        ({"save_child": True}, "depth", "kernel"),
        ({"rank": 1}, "ranks", Ranges(((1, 1),))),
        ({"rank": [0, "2"]}, "ranks", Ranges(((0, 0), (2, 2)))),
        ({"device": 0}, "devices", ("0",)),
        ({"device": " CUDA, cpu:0, 01"}, "devices", ("cuda", "cpu", "1")),
        ({"paths": ["", " , "]}, "selectors", ()),
        ({"paths": "h.0"}, "backward", False),
        ({"paths": "h.0@backward"}, "backward", True),
        ({"paths": "h.0@recompute"}, "backward", True),
    ],
)
def test_forms_of_a_key(keys, field, value):
    assert getattr(config(**keys), field) == value


def test_a_regular_expression_keeps_its_commas():
    found = config(paths=["a, h.*.mlp", r"re:h\.\d{1,2}$"])
    assert [selector.text for selector in found.selectors] == ["a", "h.*.mlp", r"re:h\.\d{1,2}$"]


def test_untidy_files_mean_the_same():
    clean = config(task="statistics", dump_enable=True, ids="2_1", filter_level=0)
    untidy = (
        '{" Task": "STATISTICS ",\r\n"Dump Enable": "True", "IDS": " 2_1,", "filter_level": "0"}'
    )
    assert from_text(untidy, encoding="utf-16") == clean
    as_yaml = "task: statistics\ndump_enable: yes\nids: 2_1\nfilter_level: 0.0\n"
    assert from_text(as_yaml, "config.yaml") == clean


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tsak": "all"}, '3: "tsak" is no key; closest is "task"'),
        ({"task": "stats"}, '3: "task" is "stats"; write "statistics", "tensor" or "all"'),
        ({"save_child": 2}, '3: "save_child" is 2; write true or false'),
        ({"filter_level": 3}, '3: "filter_level" is 3; write 0, 1 or 2'),
        ({"filter_level": True}, '3: "filter_level" is true; write 0, 1 or 2'),
        ({"op_name": None}, '3: "op_name" is null; write text in double quotes'),
        (
            {"exec_range": ""},
            '3: "exec_range" is ""; write "all", "none", or the first and the last round, as "0,2"',
        ),
        (
            {"exec_range": 3},
            '3: "exec_range" is 3; rounds come in pairs of first and last, as "3,3"',
        ),
        (
            {"exec_range": "5,2"},
            '3: "exec_range" is "5,2"; write the earlier round first, as "2,5"',
        ),
        (
            {"ids": 2.1},
            '3: in "ids", "2.1" is not an op id; write numbers joined by "_", as "2" or "2_1"',
        ),
        (
            {"rank": [0, -1]},
            '5: in "rank", "-1" is not a rank; write numbers, as "0,2", or "" for all',
        ),
        (
            {"device": "gpu"},
            '3: in "device", "gpu" is not a device; '
            'write a number, a name such as "cuda" or "cuda:1", or "" for all',
        ),
        (
            {"paths": "h.0@bakward"},
            '3: in "paths", "h.0@bakward": "@bakward" is no condition; closest is "@backward"',
        ),
    ],
)
def test_errors_give_place_value_and_fix(keys, message):
    with pytest.raises(InputError) as caught:
        config(dump_enable=True, **keys)
    assert str(caught.value) == f"config.json:{message}"


def test_a_file_that_is_not_an_object():
    with pytest.raises(InputError) as caught:
        from_text("[1]")
    assert str(caught.value) == (
        'config.json:1: the file holds [1]; write keys with values, as {"key": "value"}'
    )


def test_any_value_gives_settings_or_a_message_with_its_place():
    keys = ["task", "exec_range", "ids", "op_name", "paths", "device", "rank", "filter_level"]
    texts = st.text("012_,.:@#-[ acpu", max_size=8)
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts

    @settings(derandomize=True, deadline=None, database=None, max_examples=150)
    @given(st.sampled_from(keys), scalars | st.lists(scalars, max_size=3))
    def check(key, value):
        try:
            from_text(json.dumps({key: value}))
        except InputError as error:
            message = str(error)
        else:
            return
        assert message.startswith((f'config.json:1: "{key}" ', f'config.json:1: in "{key}", '))

    check()


def test_reading_files_does_not_import_torch():
    modules = "opscope.values.config, opscope.inputs.live, opscope.inputs.table"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
