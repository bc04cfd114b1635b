"""Trains a model whose modules and classes have names that a terminal or spreadsheet would obey."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

NAMES = [
    "=cmd|' /C calc'!A0",
    "\x1b[2J\x1b]0;title\x07[/bold]\N{RIGHT-TO-LEFT OVERRIDE}",
    "-2+3;=1+1,\t@SUM(A1)\r\nINJECTED",
    '<img src=x>|*a*`b`[c](d)"$(touch ran)',
]


def hostile_model(scale):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, type(name, (nn.Linear,), {})(32, 32))
    model[2].weight.data *= scale
    return model


if __name__ == "__main__":
    model = hostile_model(float(sys.argv[1]))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        groups = None, dist.new_group(group_desc=NAMES[2])

        def reduce(layer, inputs, output):
            for group in groups:
                dist.all_reduce(output.detach(), group=group)

        for layer in model:
            layer.register_forward_hook(reduce)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        model(torch.ones(2, 32)).sum().backward()
        optimizer.step()
