"""Trains a small Transformer that FP8 hurts. docs/jobs/fp8-drift.md finds out why.

Each position has a token and a timestamp, and must name the token before it. The timestamps are
in seconds, and so far larger than the tokens' embeddings; the first layer scales them down.
"""

import argparse

import torch
from torch import nn

TOKENS, LENGTH, WIDTH = 32, 16, 64
SECONDS = 1e7


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH - 1)
        self.mixer = nn.Linear(WIDTH, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        block = nn.TransformerEncoderLayer(WIDTH, 4, 128, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, TOKENS)

        scales = torch.ones(WIDTH)
        scales[-1] = 1 / SECONDS
        nn.utils.parametrize.register_parametrization(self.mixer, "weight", Scaled(scales))

    def forward(self, tokens: torch.Tensor, seconds: torch.Tensor) -> torch.Tensor:
        features = torch.cat([self.embedding(tokens), seconds[..., None]], dim=-1)
        return self.head(self.encoder(self.mixer(features) + self.positions))


class Scaled(nn.Module):
    def __init__(self, scales: torch.Tensor) -> None:
        super().__init__()
        self.scales = scales

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight * self.scales


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(steps):
        tokens = torch.randint(TOKENS, (16, LENGTH))
        logits = model(tokens, SECONDS * torch.rand(tokens.shape))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if (step + 1) % 40 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
