"""The bytes that a model's modules would send in a step, under a layout."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from torch import nn

from opscope.api.inspections.stored import Traffic
from opscope.comm.building import build_job
from opscope.comm.by_module import REPLICAS, Sender, bytes_per_parameter, sent_by_module
from opscope.comm.families import FAMILIES
from opscope.comm.flags import Flags
from opscope.comm.hf_config import model_from_config
from opscope.comm.job import Job
from opscope.errors import InputError
from opscope.ops.tree import Tree, parameters_in
from opscope.ops.unit import Unit
from opscope.report.workloads import render_job

Notice = Callable[[str], None]
_SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel", "context_parallel_size")


def published_job(model: nn.Module, flags: Flags, notice: Notice) -> Job | None:
    """Return the job of `comm generate --hf-config`, if that describes this very model."""
    root = Tree(model, "").root
    as_json = getattr(getattr(root.module(), "config", None), "to_dict", None)
    if as_json is None:
        return None
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        file = Path(scratch, "config.json")
        file.write_text(json.dumps(as_json(), default=str), encoding="utf-8")
        try:
            described = model_from_config(str(file), lambda _: None)
        except InputError:
            return None
        family, paths = FAMILIES[described.family], {unit.path for unit in root.walk()}
        if not {f"{family.layers}.{described.layers - 1}", family.head} <= paths:
            return None
        return build_job(
            flags | {"hf_config": str(file)}, lambda text: notice(text.replace(str(file), "config"))
        )


def traffic_of(
    model: nn.Module, flags: Flags, shapes: Mapping[str, list[int] | None], notice: Notice
) -> Traffic:
    """`shapes` are those of the modules' outputs."""
    root = Tree(model, "").root
    if job := published_job(model, flags, notice):
        sent, is_published = sent_by_module(job), True
    else:
        (job, sent), is_published = _of_any_model(root, flags, shapes, notice), False
    paths = {unit.path for unit in root.walk()}
    by_path: dict[str, dict[str, int]] = defaultdict(dict)
    for (path, group), size in sent.items():
        while path not in paths:
            path = path.rpartition(".")[0]
        by_path[path][group] = by_path[path].get(group, 0) + round(size)
    _, layout, batch = render_job(job, 0)
    has_tokens = is_published or any(group not in REPLICAS for _, group in sent)
    batch = batch if has_tokens else f"Global batch {job.global_batch:,}"
    return Traffic(flags, layout, batch, is_published, dict(by_path))


def _of_any_model(
    root: Unit, flags: Flags, shapes: Mapping[str, list[int] | None], notice: Notice
) -> tuple[Job, dict[Sender, float]]:
    """Replicas exchange the model's own parameters. Its blocks are taken to be split as GPT's."""
    blocks = [u for u in root.walk() if u.level == "layer" and u.layer_number is not None]
    blocks = [unit for unit in blocks if unit.children]
    if flags.get("expert_model_parallel_size", 1) > 1:
        raise InputError("the model's experts are not known, so it cannot be split by them")
    sent: dict[Sender, float] = {}
    if any(flags.get(name, 1) > 1 for name in _SPLITS) or flags.get("frame") == "inference":
        job = build_job(_as_gpt(blocks, shapes, flags) | _usual_length(root) | flags, notice)
        notice(
            f"the model's activations travel as those of {len(blocks)} GPT blocks of width "
            f"{job.model.hidden_size} on {job.seq_length:,} tokens, as its family is not known"
        )
        prefix = f"{FAMILIES[job.model.family].layers}."
        for (path, group), size in sent_by_module(job).items():
            if path.startswith(prefix) and group not in REPLICAS:
                block = blocks[int(path.removeprefix(prefix).partition(".")[0])]
                sent[Sender(block.path, group)] = sent.get(Sender(block.path, group), 0) + size
    else:
        job = build_job({"num_layers": 1} | flags, notice)
    return job, sent | _of_replicas(root, set(blocks), shapes.keys(), job)


def _as_gpt(blocks: list[Unit], shapes: Mapping[str, list[int] | None], flags: Flags) -> Flags:
    outputs = {tuple(shapes.get(unit.path) or ()) for unit in blocks}
    if len({unit.parent for unit in blocks}) != 1 or [len(shape) for shape in outputs] != [3]:
        raise InputError(
            "only one stack of like Transformer blocks can be split by tensor, pipeline or "
            "context; give this model a layout of data parallelism alone, as --frame FSDP"
        )
    ((_, tokens, width),) = outputs
    heads = flags.get("tensor_model_parallel_size", 1) * flags.get("context_parallel_size", 1)
    sizes = {"num_layers": len(blocks), "hidden_size": width, "num_attention_heads": heads}
    return sizes | {"seq_length": tokens}


def _usual_length(root: Unit) -> Flags:
    """As for a published model. Where no config has it, the length is that of the call."""
    positions = getattr(getattr(root.module(), "config", None), "max_position_embeddings", None)
    return {"seq_length": min(positions, Job.seq_length)} if isinstance(positions, int) else {}


def _of_replicas(
    root: Unit, blocks: set[Unit], ran: Container[str], job: Job
) -> dict[Sender, float]:
    sent: dict[Sender, float] = defaultdict(float)
    counted: set[int] = set()
    # A model that is frozen altogether was set up for inference, and would not be so in training.
    is_frozen = not any(parameter.requires_grad for parameter in root.module().parameters())
    # A tied weight counts once, in a module that runs.
    for unit in sorted(root.walk(), key=lambda unit: unit.path not in ran):
        is_in_block = any(holder in blocks for holder in unit.lineage())
        for _, parameter in parameters_in(unit):
            if id(parameter) not in counted:
                counted.add(id(parameter))
                parts = job.layout.tp if is_in_block and parameter.dim() > 1 else 1
                each = bytes_per_parameter(job, is_frozen or parameter.requires_grad, is_in_block)
                sent[Sender(unit.path, "dp")] += parameter.numel() / parts * each
    return {sender: size for sender, size in sent.items() if size}
