"""`opscope comm record`."""

from typing import Annotated, Any

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering


def _flag(name: str, help: str, *aliases: str, metavar: str = "N") -> Any:
    """Spelled as `comm generate` spells it, and checked by the same code."""
    names = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}", *aliases))
    return typer.Option(*names, metavar=metavar, help=help)


Text = str | None


def record(
    words: target.Words = None,
    world_size: Annotated[
        Text, _flag("world_size", "Run one rank of so many, with no weights; pretend the others.")
    ] = None,
    rank: Annotated[Text, _flag("rank", "Which rank that is. [default: 0]")] = None,
    model: Annotated[
        Text,
        _flag("model", "A Hugging Face name, folder or config.json.", "--hf-config", metavar="ID"),
    ] = None,
    frame: Annotated[Text, _flag("frame", "FSDP (the default) or DDP.", metavar="NAME")] = None,
    tp: Annotated[Text, _flag("tensor_model_parallel_size", "[default: 1]", "--tp")] = None,
    seq_length: Annotated[Text, _flag("seq_length", "[default: 2048]")] = None,
    micro_batch: Annotated[Text, _flag("micro_batch", "[default: 1]")] = None,
    global_batch: Annotated[Text, _flag("global_batch", "[default: 4, or the next]")] = None,
    recompute: Annotated[Text, _flag("recompute", "none or full.", metavar="NAME")] = None,
    dtype: Annotated[Text, _flag("dtype", "[default: bfloat16]", metavar="NAME")] = None,
    grad_dtype: Annotated[Text, _flag("grad_dtype", "[default: --dtype]", metavar="NAME")] = None,
    trust_remote_code: target.Trust = False,
    root: target.Root = None,
    out: target.Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Record the collectives of a real program, labelled by layer.

    TARGET is script.py ARGS or -m MODULE ARGS, under torchrun or with --world_size; or --model ID
    with --world_size, which the flags after --model describe further.
    """
    from opscope.api.running.programs import Program
    from opscope.api.running.targets import refuse_root
    from opscope.api.workloads.recording import record_model, record_program
    from opscope.api.workloads.views import view_of_workload
    from opscope.comm.flags import read_flags
    from opscope.comm.recording.journal import journal_files
    from opscope.errors import InputError
    from opscope.store.launch import current_launch
    from opscope.store.run import RunFolder

    typed = {
        "--world_size": world_size,
        "--rank": rank,
        "--frame": frame,
        "--tensor_model_parallel_size": tp,
        "--seq_length": seq_length,
        "--micro_batch": micro_batch,
        "--global_batch": global_batch,
        "--recompute": recompute,
        "--dtype": dtype,
        "--grad_dtype": grad_dtype,
    }
    with answering(as_json) as answer:
        flags = read_flags(pair for pair in typed.items() if pair[1] is not None)
        chosen = target.parse_target(words, model, trust_remote_code=trust_remote_code)
        if isinstance(chosen, Program):
            folder, code = record_program(chosen, flags, root, out, force)
        else:
            refuse_root(root)
            folder, code = record_model(chosen, flags, out, force), 0
        answer.leave_to_rank_0(code)
        if journal_files(folder):
            answer.give(*view_of_workload(RunFolder(folder), may_hang=code != 0), code)
        if not code and world_size is None and current_launch().token is None:
            raise InputError(
                "nothing was recorded, as the program had no other ranks; run it as "
                "`torchrun --nproc-per-node 2 -m opscope comm record ...`, or add --world_size N"
            )
        lines = [] if code else ["The program made no collective."]
        answer.give({"folder": folder, "collectives": []}, lines, code)
