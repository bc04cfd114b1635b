"""Trains a small attention model whose loss falls, and then turns into NaN.

docs/jobs/nan-in-training.md finds the op that is to blame.
"""

import torch
from torch import nn

TOKENS, LENGTH, WIDTH = 32, 16, 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        weights = (query @ key.mT / WIDTH**0.5).exp()
        return weights / weights.sum(-1, keepdim=True) @ value


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.attention = Attention()
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.attention(self.embedding(tokens) + self.positions))


def main() -> None:
    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-2, betas=(0.9, 0.9))
    for step in range(1000):
        tokens = torch.randint(TOKENS, (16, LENGTH))
        loss = nn.functional.cross_entropy(model(tokens).mT, tokens.roll(1, 1))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 40 == 0:
            print(f"step {step}: loss {loss.item():.3g}")


if __name__ == "__main__":
    main()
