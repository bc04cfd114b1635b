"""What profiling costs llama.cpp's decoding, as a paired ratio, and how much of it nodes cover.

Two processes hold the same model, one plain and one under `opscope profile`, and take turns at
decoding a few tokens. They are llama-server's, since it can be asked for one turn at a time, and
the times are its own. `--control` leaves both plain, to show the noise.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.compute as pc

import opscope
from opscope.store.manifest import describe_hardware

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import gguf_models

Turn = Callable[[], float]


@contextlib.contextmanager
def serving(prefix: list[str], model: Path, threads: int, tokens: int) -> Iterator[Turn]:
    """Give a function that decodes some tokens, and returns the milliseconds for each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*prefix, gguf_models.llama_program("llama-server"), "-m", str(model)]
    command += ["-t", str(threads), "-c", "512", "-np", "1", "--cache-ram", "0"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    body = {"prompt": "Once upon a time", "n_predict": tokens + 1, "ignore_eos": True}
    body |= {"temperature": 0}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def turn() -> float:
        time.sleep(0.25)  # The other's OpenMP threads spin for 0.2 s before they sleep.
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)["timings"]["predicted_ms"] / tokens

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(turn):
                if server.poll() is not None:
                    sys.exit(f"ended with code {server.returncode}: {' '.join(command)}")
            yield turn
        finally:
            server.terminate()


def _answers(turn: Turn) -> bool:
    try:
        return bool(turn())
    except OSError:
        return False


def coverage(folder: Path) -> float:
    """Return the share of the decode graphs' time that lies within their nodes."""
    run = opscope.load_run(folder)
    decoding = run.table("rounds").filter(pc.field("stage") == "decode")["round"]
    spans = run.table("spans").filter(pc.field("round").isin(decoding))

    def total_ns(state: str) -> int:
        rows = spans.filter(pc.field("state") == state)
        start, end, own = (rows[name].to_numpy() for name in ("start_ns", "end_ns", "overhead_ns"))
        return int((end - start - own).sum())

    return total_ns("ran") / total_ns("round")


def measure(model: Path, folder: Path, options: argparse.Namespace) -> None:
    profiler = [sys.executable, "-m", "opscope", "profile", "-o", str(folder), "--force", "--"]
    prefix = [] if options.control else profiler
    pairs = []
    # A process's luck with its memory lasts as long as it does, so start several.
    for _ in range(options.starts):
        with (
            serving([], model, options.threads, options.tokens) as plain,
            serving(prefix, model, options.threads, options.tokens) as profiled,
        ):
            for pair in range(options.pairs):
                times = {arm: arm() for arm in (plain, profiled)[:: 1 if pair % 2 else -1]}
                pairs.append((times[plain], times[profiled]))

    low, median, high = statistics.quantiles([after / before for before, after in pairs], n=4)
    plain_ms = statistics.median(before for before, _ in pairs)
    covered = "-" if options.control else f"{coverage(folder):.1%}"
    print(model.name, describe_hardware())
    print("| Threads | Plain, ms a token | Ratio | Quartiles | Pairs | Nodes cover |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {options.threads} | {plain_ms:.2f} | {median:.3f} | {low:.3f} to {high:.3f} "
        f"| {len(pairs)} | {covered} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file; by default, SmolLM2-135M in Q8_0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8, help="in each turn")
    parser.add_argument("--pairs", type=int, default=20, help="of turns, for each start")
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--control", action="store_true", help="profile neither")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or gguf_models.write_gguf(
            gguf_models.smollm2_folder(), Path(scratch, "smollm2-135m-q8_0.gguf"), "Q8_0"
        )
        measure(model, Path(scratch, "run"), options)


if __name__ == "__main__":
    main()
