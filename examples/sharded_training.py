"""Trains a small language model: alone, or under torchrun with its blocks split over the ranks.

Two flags each plant a mistake that people make. docs/jobs/parallel-or-compiled.md finds the first,
and docs/jobs/hang.md the second.
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TOKENS, LENGTH, WIDTH, HEADS = 32, 16, 64, 4
SPLITS = {
    "attention.query": ColwiseParallel(),
    "attention.key": ColwiseParallel(),
    "attention.value": ColwiseParallel(),
    "attention.out": RowwiseParallel(),
    "up": ColwiseParallel(),
    "down": RowwiseParallel(),
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = HEADS
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(-2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x + self.attention(x))
        return x + self.down(nn.functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


def split(model: Model, *, keep_heads: bool) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    for block in model.blocks:
        parallelize_module(block, mesh, SPLITS)
        if not keep_heads:
            block.attention.heads //= mesh.size()


def loss_of(model: Model) -> torch.Tensor:
    tokens = torch.randint(TOKENS, (4, LENGTH))
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-heads", action="store_true", help="forget to divide the heads")
    parser.add_argument("--validate", action="store_true", help="at the end, on rank 0 alone")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    is_split, is_first = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    if is_split:
        split(model, keep_heads=options.keep_heads)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = loss_of(model)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if is_first:
            print(f"step {step}: loss {loss.item():.7f}")
    if options.validate and is_first:
        if is_split:  # Give up after five seconds, not half an hour.
            dist.group.WORLD.set_timeout(timedelta(seconds=5))
        print(f"validation: loss {loss_of(model).item():.7f}")
    if is_split:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
