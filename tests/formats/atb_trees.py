"""Small models, and a parse of the tree that shares nothing with the code under test."""

import csv
import json

import torch
from torch import nn

import opscope

DTYPES = {0: torch.float32, 1: torch.float16, 9: torch.int64, 12: torch.bool, 27: torch.bfloat16}
TOKENS = torch.tensor([[1, 5, 2]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.fc = nn.Linear(4, 4)

    def forward(self, x, mask=None):
        return x + self.fc(self.norm(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(8, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 8, bias=False)

    def forward(self, tokens, mask=None, past=None):
        x = self.embed(tokens) * 2
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


class Sink(nn.Module):
    """One layer, which is given whatever a test wants dumped."""

    def forward(self, *tensors):
        return None


def dump(model, out, *inputs, rounds=1, **options):
    with torch.no_grad(), opscope.dump(model, out, **{"format": "atb", "task": "all"} | options):
        for _ in range(rounds):
            model(*inputs)
    return out


def dump_with_config(out, **config):
    file = out.with_suffix(".json")
    file.write_text(json.dumps({"task": "all", "dump_enable": True} | config))
    model = Net()
    with torch.no_grad(), opscope.dump(model, out, config=file, format="atb"):
        model(TOKENS)
    return round_folder(out)


def round_folder(out, execution=0):
    (process,) = (out / "atb_dump_data" / "data").iterdir()
    return process / str(execution)


def csv_rows(folder):
    with (folder / "statistic.csv").open(newline="") as stream:
        return list(csv.DictReader(stream, quoting=csv.QUOTE_NONE))


def header_of(file):
    lines = file.read_bytes().partition(b"$End=1\n")[0].decode().splitlines()
    return dict(line.split("=") for line in lines)


def tensor_in(file):
    header, data = header_of(file), file.read_bytes().partition(b"$End=1\n")[2]
    shape = [int(size) for size in header["dims"].split(",") if size]
    return torch.frombuffer(bytearray(data), dtype=DTYPES[int(header["dtype"])]).view(shape)


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
