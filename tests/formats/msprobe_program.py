"""Trains a model for two steps, under msProbe when run as: PROGRAM FOLDER TASK LEVEL MODE."""

import json
import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.act = nn.Tanh()

    def forward(self, mask, x, scale=1.0, extra=None):
        return {"mask": mask, "hidden": x + self.act(self.fc(self.act(x))) * scale}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(8, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 8, bias=False)

    def forward(self, tokens):
        x, mask = self.embed(tokens), torch.tensor([0, -math.inf])
        for block in self.blocks:
            x = block(mask, x, scale=0.5, extra=(torch.ones(3).bfloat16(), tokens > 1))["hidden"]
        return self.head(checkpoint(self.norm, x, use_reentrant=False, early_stop=False))


def train(model, step):
    model.zero_grad()
    model(torch.tensor([[1, 5, step]])).square().sum().backward()


def main(folder, task, level, mode):
    from msprobe.pytorch import PrecisionDebugger

    config = Path(folder).with_suffix(".json")
    options = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": mode}
    config.write_text(
        json.dumps({"task": task, "level": level, "dump_path": folder, task: options})
    )
    debugger, model = PrecisionDebugger(config_path=str(config)), Net()
    for step in range(2):
        debugger.start(model)
        train(model, step)
        debugger.stop()
        debugger.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
