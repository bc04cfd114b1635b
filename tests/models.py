"""Small models, and ways to look at their runs."""

import torch
from torch import nn

import opscope


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-3)
        self.up = nn.Linear(width, 2 * width)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x, scale=1.0):
        return x + self.down(self.act(self.up(self.norm(x)))) * scale


class Toy(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.word_embedding = nn.Embedding(20, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 20, bias=False)

    def forward(self, tokens):
        x = self.word_embedding(tokens)
        for block in self.blocks:
            x = block(x, scale=0.5)
        return self.head(x)


TOKENS = torch.tensor([[1, 5, 7], [2, 2, 19]])
LAYERS = ["word_embedding", "blocks.0", "blocks.1", "head"]


def toy(**sizes):
    torch.manual_seed(0)
    return Toy(**sizes)


def hugging_face(family, **settings):
    import transformers as hf

    torch.manual_seed(0)
    tokens = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    if family == "gpt2":
        config = hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, **tokens, **settings)
        return hf.GPT2LMHeadModel(config).eval()
    if family == "t5":
        sizes = {"num_layers": 2, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
        config = hf.T5Config(**sizes, decoder_start_token_id=0, **tokens, **settings)
        return hf.T5ForConditionalGeneration(config).eval()
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 32}
    config = hf.LlamaConfig(
        num_attention_heads=2, num_key_value_heads=1, **sizes, **tokens, **settings
    )
    return hf.LlamaForCausalLM(config).eval()


def rows(folder, table="tensors", **wanted):
    found = opscope.load_run(folder).table(table).to_pylist()
    return [row for row in found if all(row[key] == value for key, value in wanted.items())]


def column(folder, name, table="ops", /, **wanted):
    return [row[name] for row in rows(folder, table, **wanted)]


def stored(run, row):
    keys = ("path", "role", "index", "round", "kernel", "phase", "call", "rank")
    return run.tensor(**{key: row[key] for key in keys})


def payload_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def assert_clean(folder):
    assert opscope.load_run(folder).notices == []
