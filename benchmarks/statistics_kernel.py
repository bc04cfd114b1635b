"""The statistics kernel beside torch's min, max, sum and norm, on one thread."""

import math
import time
from collections.abc import Callable

import torch

from opscope.kernels import strided
from opscope.store.manifest import describe_hardware

REPEATS = 15


def best_seconds(arms: list[Callable[[], object]], calls: int) -> list[float]:
    """The arms take turns, so that a busy moment hurts them alike."""
    best = [math.inf] * len(arms)
    for _ in range(REPEATS):
        for position, arm in enumerate(arms):
            start = time.perf_counter()
            for _ in range(calls):
                arm()
            best[position] = min(best[position], (time.perf_counter() - start) / calls)
    return best


def compare(label: str, tensor: torch.Tensor) -> None:
    def reductions() -> object:
        return tensor.min(), tensor.max(), tensor.sum(), tensor.norm()

    def kernel() -> object:
        return strided.summarise(*strided.memory_of(tensor), 1, None)

    theirs, ours = best_seconds([reductions, kernel], calls=max(1, 20_000_000 // tensor.nbytes))
    rates = (f"{tensor.nbytes / seconds / 1e9:.1f}" for seconds in (theirs, ours))
    print("|", " | ".join([label, *rates, f"{theirs / ours:.2f}x"]), "|")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(describe_hardware())
    print("| Input | torch, GB/s | opscope, GB/s | Ratio |\n|---|---|---|---|")
    for size, size_bytes in (("400 KB", 400_000), ("64 MB", 64_000_000)):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            name = str(dtype).removeprefix("torch.")
            compare(f"{size} {name}", torch.randn(size_bytes // dtype.itemsize).to(dtype))
        mask = torch.zeros(size_bytes // 4).masked_fill(
            torch.rand(size_bytes // 4) < 0.5, -math.inf
        )
        compare(f"{size} float32, half -inf", mask)


if __name__ == "__main__":
    main()
