"""One tool's cost, measured in a process of its own: the peers patch torch for good."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16

Forward = Callable[[torch.Tensor], object]
Tool = Callable[[torch.nn.Module, Path], AbstractContextManager[Forward]]


def opscope_with(**options: object) -> Tool:
    @contextlib.contextmanager
    def tool(model: torch.nn.Module, folder: Path) -> Iterator[Forward]:
        import opscope

        config = None if options else folder / "config.json"
        if config:
            config.write_text('{"dump_enable": false}')
        with opscope.dump(model, folder / "run", config=config, **options):
            yield model

    return tool


def msprobe_with(task: str, level: str) -> Tool:
    @contextlib.contextmanager
    def tool(model: torch.nn.Module, folder: Path) -> Iterator[Forward]:
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task=task, level=level, dump_path=str(folder))

        def forward(tokens: torch.Tensor) -> None:
            debugger.start(model)
            model(tokens)
            debugger.stop()
            debugger.step()

        yield forward

    return tool


@contextlib.contextmanager
def torchlens(model: torch.nn.Module, folder: Path) -> Iterator[Forward]:
    import torchlens

    yield lambda tokens: torchlens.trace(model, tokens)


@contextlib.contextmanager
def nothing(model: torch.nn.Module, folder: Path) -> Iterator[Forward]:
    yield model


OURS: dict[str, Tool] = {
    "control: no tool": nothing,
    "opscope: attached, dump disabled": opscope_with(),
    "opscope: statistics, every module": opscope_with(task="statistics"),
    "opscope: statistics, every kernel": opscope_with(task="statistics", depth="kernel"),
    "opscope: tensors, every module": opscope_with(task="tensor"),
}
PEERS: dict[str, Tool] = {
    "msprobe: statistics, every module": msprobe_with("statistics", "L0"),
    "msprobe: statistics, modules and APIs": msprobe_with("statistics", "mix"),
    "msprobe: tensors, every module": msprobe_with("tensor", "L0"),
    "torchlens: trace": torchlens,
}


def seconds_of(forward: Forward, rounds: int) -> list[float]:
    durations = []
    for _ in range(rounds):
        tokens = torch.randint(0, 40_000, (1, TOKENS))  # New values, as in real use.
        start = time.perf_counter()
        forward(tokens)
        durations.append(time.perf_counter() - start)
    return durations


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def with_tool(tool: Tool, model: torch.nn.Module, rounds: int) -> tuple[float, float]:
    """Return a round's seconds and bytes, after the first, with its share of closing the run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tool(model, folder) as forward:
            seconds_of(forward, 1)
            first_bytes = size_of(folder)
            durations = seconds_of(forward, rounds)
            later_bytes = size_of(folder) - first_bytes
            closing = time.perf_counter()
        closing_seconds = time.perf_counter() - closing
    return statistics.median(durations) + closing_seconds / (rounds + 1), later_bytes / rounds


def measure(name: str, blocks: int, rounds: int) -> dict[str, float]:
    """Alternate plain and recorded blocks of rounds. A peer can only have the one block."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    seconds_of(model, 3)
    ratios, plain = [], statistics.median(seconds_of(model, rounds))
    for _ in range(blocks):
        seconds, size_bytes = with_tool((OURS | PEERS)[name], model, rounds)
        after = statistics.median(seconds_of(model, rounds)) if name in OURS else plain
        ratios.append(2 * seconds / (plain + after))
        plain = after
    return {
        "ratio": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
        "plain_ms": plain * 1e3,
        "megabytes": size_bytes / 1e6,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        result = measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    print(f"\n{json.dumps(result)}")
