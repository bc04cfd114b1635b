"""Compares a run of llama.cpp with a Hugging Face model, which is run on the same tokens."""

import contextlib
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opscope.api.runs import open_store
from opscope.errors import InputError
from opscope.formats.ggml.dump import RUNTIME
from opscope.inputs.model_request import ModelRequest
from opscope.ops.identity import path_name
from opscope.store.manifest import MANIFEST
from opscope.store.run import RunFolder
from opscope.values.diff.explaining.evidence import scalars_in
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.search import Request

if TYPE_CHECKING:
    from torch import nn


class _Step(NamedTuple):
    sequence: int
    position: int
    token_ids: list[int]


def is_model_for(reference: object, candidate: object) -> bool:
    """Say whether the candidate is a run of llama.cpp, and the reference a model or its name."""
    is_named = isinstance(reference, str | os.PathLike) and _names_a_model(Path(reference))
    return (is_named or hasattr(reference, "named_modules")) and is_llama_folder(candidate)


def is_llama_folder(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or not os.path.lexists(Path(source, MANIFEST)):
        return False
    store = open_store(Path(source), salvage=True)
    return store.manifest["kind"] == "dump" and next(_rounds(store), {}).get("runtime") == RUNTIME


def _names_a_model(reference: Path) -> bool:
    """Say whether it is a checkpoint's folder or may be a name on the Hub, rather than a run."""
    if os.path.lexists(reference):
        return (reference / "config.json").is_file() and not (reference / MANIFEST).exists()
    return re.fullmatch(r"[\w.-]+/[\w.-]+", str(reference)) is not None and not os.path.lexists(
        reference.parent
    )


def compare_with_model(model: "nn.Module", store: RunFolder, request: Request) -> Outcome:
    from opscope.api.diffs.diffing import searched
    from opscope.api.dumps.dumping import recording
    from opscope.api.running.options import Options
    from opscope.values.diff.rerun.model_replay import ModelReplay

    steps, notice = _steps(store)
    paths = _recorded_paths(store, model)
    _check_vocabulary(model, steps, store)
    settings = next(_rounds(store))
    has_values = settings.get("task") != "statistics"
    # A rerun costs the same for one token as for many, but only values can be cut up by token.
    if has_values and "" in paths:
        steps = _joined(steps)

    def drive() -> None:
        _run(model, steps, keeps_all_logits=has_values)

    options = Options(
        task="tensor" if has_values else "statistics",
        only=() if "" in paths and not settings.get("only") else tuple(map(path_name, paths)),
        max_bytes=sys.maxsize,
    )
    with tempfile.TemporaryDirectory(prefix="opscope-") as scratch:
        with _showing_rope_base(model), recording(model, scratch, options, force=False):
            drive()
        reference = RunFolder(Path(scratch))
        if not reference.is_whole():
            raise InputError(
                f"{reference.notices()[-1]}; TMPDIR chooses where a comparison is recorded"
            )
        outcome = searched(reference, store, replace(request, replay=ModelReplay(model, drive)))
    return replace(outcome, notices=[*outcome.notices, *filter(None, [notice])])


def settled_by_its_model(
    reference: RunFolder, candidate: RunFolder, request: Request
) -> Outcome | None:
    """Rerun the model that the reference run names, if this machine still has it unchanged."""
    from opscope.api.diffs.diffing import searched

    roots = reference.batches("ops", reference.ranks()[0], ("arguments",))
    first = next((batch["arguments"][0].as_py() for batch in roots if batch.num_rows), None)
    name = scalars_in(first).get("name_or_path")
    if not isinstance(name, str) or not name or not _is_at_hand(name):
        return None
    from opscope.inputs.hub import load_alone
    from opscope.values.diff.rerun.model_replay import ModelReplay

    try:
        replay = ModelReplay(load_alone(ModelRequest(name)))
        outcome = searched(reference, candidate, replace(request, replay=replay))
    except InputError:
        return None
    notice = f"{name}, which the reference recorded, was rerun as --replay would have"
    return replace(outcome, notices=[notice, *outcome.notices])


def _is_at_hand(name: str) -> bool:
    """Nothing is downloaded that was not asked for."""
    if os.path.lexists(Path(name, "config.json")):
        return True
    try:
        from huggingface_hub import try_to_load_from_cache

        files = "model.safetensors", "model.safetensors.index.json"
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in files)
    except (ImportError, ValueError):
        return False


@contextlib.contextmanager
def _showing_rope_base(model: "nn.Module") -> Iterator[None]:
    """Have a run list it among attention's attributes, as llama.cpp's does, to explain a fault."""
    rope = getattr(getattr(model, "config", None), "rope_parameters", None) or {}
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules() if "rope_theta" in rope else ():
            if name.endswith(".self_attn") and not hasattr(module, "rope_theta"):
                vars(module)["rope_theta"] = float(rope["rope_theta"])
                stack.callback(delattr, module, "rope_theta")
        yield


def _rounds(store: RunFolder) -> Iterator[dict[str, Any]]:
    for rank in store.ranks():
        for batch in store.batches("rounds", rank, ("round", "settings")):
            for row in batch.to_pylist():
                yield scalars_in(row["settings"]) | {"round": row["round"]}


def _steps(store: RunFolder) -> tuple[list[_Step], str | None]:
    """Return the rounds up to the first whose cache cannot be rebuilt, and why it cannot."""
    steps: list[_Step] = []
    lengths: dict[int, int] = {}
    for settings in _rounds(store):
        number = settings["round"]
        sequence, position, tokens = (settings[key] for key in _Step._fields)
        if sequence is not None and tokens and position <= lengths.get(sequence, 0):
            steps.append(_Step(sequence, position, tokens))
            lengths[sequence] = position + len(tokens)
            continue
        problem = (
            "mixes several sequences, or continues a cache that was shifted or restored"
            if sequence is None
            else "continues tokens that were not recorded"
        )
        if not steps:
            raise InputError(
                f"{store.folder}: round {number} {problem}, so the model cannot be run as "
                "llama.cpp was; record one prompt at a time, from round 0"
            )
        return steps, f"round {number} {problem}, so the model was run only up to it"
    return steps, None


def _joined(steps: list[_Step]) -> list[_Step]:
    """Make one step of each generation, unless one goes back or is interrupted by another."""
    joined: list[_Step] = []
    for step in steps:
        if step.position == 0:
            joined.append(step._replace(token_ids=list(step.token_ids)))
        elif (step.sequence, step.position) == (joined[-1].sequence, len(joined[-1].token_ids)):
            joined[-1].token_ids.extend(step.token_ids)
        else:
            return steps
    return joined


def _recorded_paths(store: RunFolder, model: "nn.Module") -> list[str]:
    ops = store.table("ops", ["path", "kernel"])
    paths = ops.filter(ops["kernel"].is_null())["path"].unique().to_pylist()
    if not paths:
        raise InputError(
            f"{store.folder}: holds only ggml's kernels, which PyTorch does not have; "
            'record modules too, as with --only "in:model.layers.3"'
        )
    known = dict(model.named_modules())
    ran = (entry["path"] for entry in store.manifest["model"])
    if missing := next((path for path in ran if path not in known), None):
        raise InputError(
            f'{store.folder}: has "{missing}", and the model does not; give the model that the '
            "GGUF file was made from, which has to be a Llama, a Mistral or a Qwen"
        )
    return list(paths)


def _check_vocabulary(model: Any, steps: list[_Step], store: RunFolder) -> None:
    size = model.get_input_embeddings().num_embeddings
    largest = max(max(step.token_ids) for step in steps)
    if largest >= size:
        raise InputError(
            f"{store.folder}: has token {largest}, and the model has only {size}; "
            "give the model that the GGUF file was made from"
        )


def _run(model: "nn.Module", steps: list[_Step], keeps_all_logits: bool) -> None:
    import torch

    device = next(model.parameters()).device
    # transformers has renamed it.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    caches: dict[int, Any] = {}
    for step in steps:
        cache = caches.get(step.sequence) if step.position else None
        if cache is not None and (surplus := cache.get_seq_length() - step.position):
            cache.crop(-surplus)
        with torch.no_grad():
            result = model(
                input_ids=torch.tensor([step.token_ids], device=device),
                position_ids=torch.arange(len(step.token_ids), device=device)[None] + step.position,
                use_cache=True,
                logits_to_keep=0 if keeps_all_logits else 1,
                **{name: cache},
            )
        caches[step.sequence] = result[name]
