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
PLAIN_CALL = torch.nn.Module.__call__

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


def seconds_of(forward: Forward) -> float:
    tokens = torch.randint(0, 40_000, (1, TOKENS))  # New values, as in real use.
    start = time.perf_counter()
    forward(tokens)
    return time.perf_counter() - start


def plain_seconds_of(model: torch.nn.Module) -> float:
    """Step around opscope, whose only hold on a forward is its wrapper of this one method."""
    wrapped, torch.nn.Module.__call__ = torch.nn.Module.__call__, PLAIN_CALL
    try:
        return seconds_of(model)
    finally:
        torch.nn.Module.__call__ = wrapped


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(name: str, rounds: int) -> dict[str, float]:
    """Pair each round with a plain one: just before it or, for a peer, before its import."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    earlier = [seconds_of(model) for _ in range(2 + (rounds if name in PEERS else 0))][2:]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (OURS | PEERS)[name](model, folder) as forward:
            seconds_of(forward)  # The first round reads the weights.
            first_bytes = size_of(folder)
            pairs = [
                (earlier.pop() if earlier else plain_seconds_of(model), seconds_of(forward))
                for _ in range(rounds)
            ]
            closing = time.perf_counter()
        closing_seconds = time.perf_counter() - closing
        later_bytes = size_of(folder) - first_bytes

    ratios = [(seconds + closing_seconds / rounds) / plain for plain, seconds in pairs]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return {
        "ratio": middle,
        "low": low,
        "high": high,
        "plain_ms": statistics.median(plain for plain, _ in pairs) * 1e3,
        "megabytes": max(later_bytes, 0) / rounds / 1e6,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        result = measure(sys.argv[1], int(sys.argv[2]))
    print(f"\n{json.dumps(result)}")
