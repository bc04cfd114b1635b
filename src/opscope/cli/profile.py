"""`opscope profile`."""

from pathlib import Path
from typing import Annotated

import typer

from opscope.api.running.executables import Executable
from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.cli.options import By, Limit, MaxSize, Only, WarmUp
from opscope.errors import InputError


def profile(
    words: target.Words = None,
    only: Only = None,
    threads: Annotated[
        str | None, typer.Option(metavar="N,...", help="The thread count, or several to sweep.")
    ] = None,
    warm_up: WarmUp = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How often --model runs, after warm-up.")
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Run --model backward too.")] = False,
    by: By = None,
    limit: Limit = None,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE|stderr", help="Write every round's Markdown table there."),
    ] = None,
    max_size: MaxSize = None,
    model: target.Model = None,
    data: target.Data = None,
    max_rows: target.MaxRows = None,
    dtype: target.Dtype = None,
    device: target.Device = None,
    generate: target.Generate = None,
    trust_remote_code: target.Trust = False,
    root: target.Root = None,
    out: target.Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Time every op on every thread.

    TARGET is script.py ARGS, -m MODULE ARGS, --model ID, or -- llama-cli ARGS.
    """
    from opscope.api.dumps.halting import wait_for_ranks
    from opscope.api.profiles.exports import check_file, export_markdown
    from opscope.api.profiles.sweeping import parse_threads, record_sweep
    from opscope.api.profiles.views import parse_view, view_of
    from opscope.api.running.options import Options, parse_size
    from opscope.api.running.targets import Recorded, record
    from opscope.store.run import RunFolder
    from opscope.timing.choice import Wanted
    from opscope.timing.machine import store_peaks
    from opscope.timing.reader import Reader

    with answering(as_json) as answer:
        chosen = target.parse_target(
            words,
            model,
            allow_executable=True,
            data=data,
            max_rows=max_rows,
            dtype=dtype,
            device=device,
            generate=generate,
            trust_remote_code=trust_remote_code,
        )
        view, counts = parse_view(by), [] if threads is None else parse_threads(threads)
        for_torch = {"rounds": rounds, "backward": backward, "root": root, "max-size": max_size}
        for name, value in for_torch.items():
            if value and isinstance(chosen, Executable):
                raise InputError(f"--{name} is for PyTorch, not {chosen.words[0]}; leave it out")
        max_bytes = parse_size(max_size)
        if table is not None:
            check_file(table, force)

        def run(folder: Path | None, count: int | None) -> Recorded:
            names = tuple(only or ())
            if isinstance(chosen, Executable):
                from opscope.api.llama.profiling import record_profile

                return record_profile(chosen, folder, force, names, count, warm_up)
            options = Options(
                kind="profile",
                only=names,
                threads=count,
                warm_up=warm_up,
                rounds=rounds,
                backward=backward,
                root=root,
                max_bytes=max_bytes,
            )
            return record(chosen, folder, options, force)

        if len(counts) > 1:
            recorded = record_sweep(run, out, counts)
        else:
            recorded = run(out, counts[0] if counts else None)
        answer.leave_to_rank_0(recorded.exit_code)
        if not recorded.exit_code:  # A launcher must hear of a failure at once.
            wait_for_ranks(RunFolder(recorded.folder))
        store_peaks(recorded.folder)

        store = RunFolder(recorded.folder)
        if table is not None:
            export_markdown(Reader(store, Wanted()), table)
        answer.give(*view_of(store, Wanted(), view, limit), recorded.exit_code)
