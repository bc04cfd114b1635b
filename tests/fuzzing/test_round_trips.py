"""What we write reads back, by our own parser or by the program that it is written for."""

import dataclasses
import os
import subprocess

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from opscope.comm.predicting.cluster import BUILT_IN
from opscope.comm.predicting.cluster_file import cluster_text, read_cluster
from opscope.formats import aiob
from opscope.formats.atb import binfile
from opscope.formats.atb.dtypes import BY_NAME
from opscope.formats.named.keys import slots_of
from opscope.messages import printable, shell_line
from opscope.ops.identity import PHASES, Namer, OpId
from opscope.ops.ranges import Ranges
from opscope.report.profile_table import markdown_text
from opscope.store.events import members_text, ranks_in

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=50)
HOSTILE = st.text("ab1 \\'\"`$!*_~|<>&[]()#:=-\n\t\x1b\u202e\xe9", min_size=1)
SMALL = st.integers(0, 20)


@SEEDED
@given(st.lists(st.tuples(SMALL, SMALL), min_size=1))
def test_ranges(spans):
    ranges = Ranges.parse("+".join(f"{a}-{a + more}" if more else str(a) for a, more in spans))
    expected = {n for first, more in spans for n in range(first, first + more + 1)}
    assert {n for n in range(50) if n in ranges} == expected


@SEEDED
@given(st.lists(SMALL, min_size=1, unique=True))
def test_a_groups_members(ranks):
    assert list(ranks_in(members_text(ranks))) == ranks


@SEEDED
@given(
    st.builds(
        OpId, HOSTILE, st.sampled_from([None, "aten.mm"]), st.sampled_from(PHASES), *[SMALL] * 3
    ),
    st.sampled_from(["input", "output"]),
    SMALL,
)
def test_an_ops_printed_name_is_a_tensors_key(op, role, index):
    key = f"{Namer([op]).name(op)}:{role}{index}"
    assert slots_of([key], []) == {key: (op, role, index)}


def test_compute_times(tmp_path):
    timings = st.builds(aiob.Timing, *[st.integers(0, 10**12).map(lambda ns: ns / 1000)] * 3)
    sections = st.builds(aiob.Section, timings, st.none() | timings)

    @SEEDED
    @given(st.dictionaries(st.text("ab_1", min_size=1), sections, min_size=1, max_size=3), SMALL)
    def check(by_name, iterations):
        times = aiob.ComputeTimes(by_name, iterations, {"device": "a: b"})
        (tmp_path / "times.txt").write_text(aiob.compute_text(times))
        assert aiob.read_compute_times(tmp_path / "times.txt") == times

    check()


def test_clusters(tmp_path):
    @SEEDED
    @given(HOSTILE.map(str.strip).filter(bool), st.integers(1, 9999), st.integers(-8, 4))
    def check(name, digits, exponent):
        device = dataclasses.replace(
            BUILT_IN["h100"].device, memory_gb=float(f"{digits}e{exponent}")
        )
        cluster = dataclasses.replace(BUILT_IN["h100"], name=name, device=device)
        (tmp_path / "cluster.yaml").write_text(cluster_text(cluster), "utf-8")
        assert read_cluster(tmp_path / "cluster.yaml") == cluster

    check()


def test_atbs_tensors(tmp_path):
    @SEEDED
    @given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from(["float16", "int64", "uint8"]))
    def check(shape, dtype):
        data = np.arange(np.prod(shape)).astype(dtype).tobytes()
        (tmp_path / "a.bin").write_bytes(
            binfile.data_header(BY_NAME[dtype], shape, len(data)) + data
        )
        found = binfile.read_header(tmp_path / "a.bin")
        assert (found.dtype.name, found.shape, found.read().tobytes()) == (dtype, shape, data)

    check()


@SEEDED
@given(st.lists(HOSTILE | st.just("") | st.just("\udcff1"), min_size=1))
def test_bash_reads_a_printed_command_as_its_words(words):
    line = shell_line("printf", r"%s\0", *words)
    assert line.isprintable()
    printed = subprocess.run(["bash", "-c", os.fsencode(line)], capture_output=True, check=True)
    assert printed.stdout.split(b"\0")[:-1] == list(map(os.fsencode, words))


@settings(SEEDED, max_examples=200)
@given(HOSTILE)
def test_a_name_in_a_markdown_table_is_one_cell_of_plain_text(name):
    table = f"| name | next |\n| - | - |\n| {markdown_text(name)} | 1 |\n"
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [[(c.type, c.content) for c in t.children] for t in tokens if t.type == "inline"]
    shown = printable(name).strip()
    assert cells[2:] == [[("text", shown)] if shown else [], [("text", "1")]]
