"""Every parser of our own, with a sample that it reads. Both the tests and the fuzzer damage these.

Whatever it is given, a parser has to return or raise `InputError`. Each is followed as far as the
code that trusts its result.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fuzzing import binary_samples

from opscope.api.diffs.options import read_names
from opscope.api.llama.spools import SpoolSettings, convert_spools
from opscope.api.running.options import parse_size
from opscope.api.runs import open_store
from opscope.api.workloads.views import view_of_workload
from opscope.comm.building import build_job
from opscope.comm.flags import read_flags
from opscope.comm.hf_config import model_from_config
from opscope.comm.predicting.cluster_file import read_cluster
from opscope.formats.aiob import read_compute_times
from opscope.formats.ggml.dump_calls import Outline
from opscope.formats.ggml.dump_wire import Graph
from opscope.formats.named.keys import slots_of
from opscope.inputs.document import read_document
from opscope.inputs.hub.data import read_examples
from opscope.inputs.hub.labels import classes_of
from opscope.inputs.numbers import readings
from opscope.inputs.table import read_table
from opscope.ops.ranges import Ranges
from opscope.ops.selector import parse_selectors
from opscope.precision.recipes import recipe_named
from opscope.precision.rules.reader import read_rules
from opscope.store.folder import create_run
from opscope.tuning.bench.results import read_results
from opscope.tuning.conf import read_conf
from opscope.tuning.journal import Journal
from opscope.values.config import read_config

TESTS = Path(__file__).parents[1]
_RUN = TESTS / "store/samples/v1"
_HUNG = TESTS / "comm/samples/hung-v1"
_ATB_ROUND = "atb_dump_data/data/0_77/0"


class Target(NamedTuple):
    sample: bytes
    read: Callable[[Path], object]  # is given the file
    file: str = "typed.txt"
    beside: Path | None = None  # a folder to copy around it

    def result(self, content, folder):
        """Read the content in place of the sample. `folder` is this target's own."""
        if self.beside:  # Opening a run may change it.
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(self.beside, folder)
        (file := folder / self.file).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return self.read(file)


def _typed(text, parse):
    """Python decodes a command line's words in this way. They cannot hold NUL."""

    def read(file):
        return parse(file.read_bytes().replace(b"\0", b"").decode(errors="surrogateescape"))

    return Target(text.encode(), read)


def _saved(path, read, under=""):
    sample = TESTS / (path if "/" in path else f"fuzzing/samples/{path}")
    return Target(sample.read_bytes(), read, str(Path(under, sample.name)))


def _in_run(run, file, read):
    return Target((run / file).read_bytes(), read, file, run)


def _job(text):
    words = (word.partition("=") for word in text.split(" "))
    return build_job(read_flags((name, value) for name, _, value in words), lambda _: None)


def _cells(file):
    table = read_table(file)
    return [table.texts(column) for column in table.columns], table.numbers(table.columns[-1])


def _examples(file):
    examples = read_examples(file)
    rows = examples.rows(["text"], None)
    labels = classes_of(examples.content, "label", {0: "bad", 1: "good"}, len(rows))
    return [row.texts for row in rows], labels


def _rows(levels_up=0, salvage=False):
    def read(file):
        store = open_store([file, *file.parents][levels_up], salvage)
        tables = {name: store.table(name).to_pylist() for name in ("ops", "tensors")}
        return tables, store.notices(), store.manifest["model"]

    return read


def _workload(file):
    store = open_store(file if file.suffix != ".jsonl" else file.parents[1])
    return store.table("events").to_pylist(), view_of_workload(store)[0].get("collectives")


def _spool(file):
    shutil.rmtree(file.with_name("run"), ignore_errors=True)
    run = create_run(file.with_name("run"), "profile", "", False)
    (run / ".spools").mkdir()
    file.rename(run / ".spools" / file.name)
    convert_spools(run, SpoolSettings([], None, None), None)
    store = open_store(run)
    return store.table("timings").to_pylist(), store.notices()


def _graph(file):
    """Our own library lays out the description, but the names in it are the GGUF file's."""
    description = binary_samples.graph_description(file.read_bytes().split())
    return list(Outline(Graph("model.gguf", "llama", 0, False, description)).units)


TARGETS = {
    "selectors": _typed(
        "h.*.mlp/mm#1-2@backward@round=3+5,in:a%3Ab,id:2_1,layer:0-@rank=1@device=cuda",
        parse_selectors,
    ),
    "pattern": _typed(r"re:(q|k)_proj\.[0-9]{1,2}$", parse_selectors),
    "ranges": _typed("1+3-5+8-", Ranges.parse),
    "numbers": _typed("-1,234.5e3", readings),
    "size": _typed("1.5GiB", parse_size),
    "recipe": _typed("fp8_delayed_scaling:e4m3,margin=1,amax_history_len=16", recipe_named),
    "job-flags": _typed(
        "-m=7 --world_size=16 --tensor_model_parallel_size=2 --pipeline_model_parallel=2 "
        "--global_batch=64 --micro_batch=2 --seq_length=128 --moe_enable=true --num_experts=4 "
        "--enable_sequence_parallel=1",
        _job,
    ),
    "tensor-keys": _typed(
        "a.0.input a.0.output[1] a/aten.mm#2@backward@round=1 b_output_0 %2D:input",
        lambda text: slots_of(text.split(" "), ["b"]),
    ),
    "json": _saved("config.json", lambda file: read_document(file).value),
    "yaml": _saved("conf.yaml", lambda file: read_document(file).value),
    "table": _saved("data.csv", _cells),
    "data-csv": _saved("data.csv", _examples),
    "data-jsonl": _saved("data.jsonl", _examples),
    "dump-config": _saved("config.json", read_config),
    "rules": _saved("rules.yaml", lambda file: read_rules(file).sections),
    "conf": _saved("conf.yaml", read_conf),
    "names": _saved("names.json", read_names),
    "hf-config": _saved("hf_config.json", lambda file: model_from_config(str(file), len)),
    "cluster": _saved("comm/samples/cluster-v1.yaml", read_cluster),
    "compute-times": _saved("comm/samples/compute-v1.txt", read_compute_times),
    "aicb": _saved("formats/samples/aicb_result.csv", _workload),
    "simai": _saved("formats/samples/simai.txt", _workload),
    "atb-csv": _saved("statistic.csv", _rows(5), _ATB_ROUND),
    "atb-bin": Target(binary_samples.ATB_BIN, _rows(7), f"{_ATB_ROUND}/0_Op/after/outtensor0.bin"),
    "msprobe": _saved("dump.json", _rows()),
    "safetensors": Target(binary_samples.SAFETENSORS, _rows(), "a.safetensors"),
    "npy": Target(binary_samples.NPY, _rows(), "a.npy"),
    "npz": Target(binary_samples.NPZ, _rows(), "a.npz"),
    "ggml-spool": Target(binary_samples.SPOOL, _spool, "77.spool"),
    "ggml-graph": Target(
        b"token_embd.weight blk.0.attn_q.weight blk.0.ffn_gate.weight output.weight", _graph
    ),
    "bench": _saved("tuning/samples/bench.json", read_results),
    "search-journal": _saved(
        "tuning/samples/search-v1/search.json", lambda file: Journal(file.parent, {}, False).state
    ),
    "comm-journal": _in_run(_HUNG, "ranks/rank-0.jsonl", _workload),
    "salvage-manifest": _in_run(_RUN, "manifest.json", _rows(1, salvage=True)),
    "salvage-rank": _in_run(_RUN, "ranks/1.json", _rows(2, salvage=True)),
    "salvage-stream": _in_run(_RUN, "tensors/rank-1.arrows", _rows(2, salvage=True)),
}
