"""`opscope bench`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import target
from opscope.cli.answer import Force, Json, answering
from opscope.cli.options import output
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.messages import printable, say

_ROWS, _SECONDS, _WARM_UP = 32, 3.0, 5


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=help)


def bench(
    model: Annotated[
        str, typer.Argument(metavar="ID", help="A Hugging Face name or folder, or a tuned folder.")
    ],
    instances: Annotated[int | None, _count("Processes. [default: 1, or all that fit]")] = None,
    cores: Annotated[int | None, _count("Cores of each. [default: all that fit]")] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Try every even split of the cores.")
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A conf.yaml, for its evaluation.performance keys."),
    ] = None,
    data: target.Data = None,
    max_rows: Annotated[int, _count("Use the first N rows of --data.")] = _ROWS,
    batch_size: Annotated[int, _count("Copies of a row in each call.")] = 1,
    generate: target.Generate = None,
    warm_up: Annotated[int | None, _count(f"Untimed calls. [default: {_WARM_UP}]", 0)] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S", help=f"Time each for at least this long. [default: {_SECONDS:g}]"
        ),
    ] = None,
    iterations: Annotated[int | None, _count("Or time this many calls of each.")] = None,
    trust_remote_code: target.Trust = False,
    out: Annotated[Path | None, output("A .json file or a folder.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Measure throughput, latency and memory of pinned instances, FP32 beside INT8."""
    from opscope.api.benches import benching
    from opscope.report.benches import render_results
    from opscope.report.text import next_command, short_path
    from opscope.store.naming import unused_folder
    from opscope.tuning.bench.instance import Pace
    from opscope.tuning.bench.results import check_writable, results_file
    from opscope.tuning.bench.topology import allowed_cpus, place, splits
    from opscope.tuning.folder import is_tuned

    with answering(as_json) as answer:
        if sweep and (instances or cores):
            raise InputError("--sweep chooses --instances and --cores; leave out it or them")
        if seconds is not None and iterations:
            raise InputError("--seconds and --iterations both say when to stop; give one")
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"--seconds {seconds:g}: give a time above 0")
        if config is not None:
            from opscope.tuning.conf import read_conf

            conf = read_conf(config)
            for note in conf.notes:
                if "evaluation.performance." in note:
                    say(note)
            wanted = conf.evaluation.performance
            instances = instances or wanted.configs.num_of_instance
            cores = cores or wanted.configs.cores_per_instance
            warm_up = wanted.warmup if warm_up is None else warm_up
            # Its -1 is all the data, and timing by the clock takes whole passes.
            if seconds is None and (wanted.iteration or 0) > 0:
                iterations = iterations or wanted.iteration

        cpus = allowed_cpus()
        placements = splits(cpus) if sweep else [place(cpus, instances, cores)]
        pace = Pace(_WARM_UP if warm_up is None else warm_up, seconds or _SECONDS, iterations)
        file = results_file(out or unused_folder("bench", model))
        check_writable(file, force)
        request = ModelRequest(
            model, data, generate=generate, trust_remote_code=trust_remote_code, max_rows=max_rows
        )
        results = benching.bench(request, cpus, placements, pace, batch_size, file)

        if not is_tuned(model):
            follow_up = ["tune", model, "--data", str(data or "FILE"), "--max-loss", "0.01"]
        else:
            follow_up = ["diff", "OTHER_MACHINE.json", short_path(file)]
        lines = [*render_results(results), printable(f"Saved in {short_path(file)}.")]
        answer.give(results.model_dump() | {"file": file}, [*lines, next_command(*follow_up)])
