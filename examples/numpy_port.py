"""A NumPy port of a BERT encoder, with one mistake. docs/jobs/port-differs.md finds it.

It saves its input in tokens.npz, and what it computes on the way in port.npz.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, BLOCKS, HEADS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12
WEIGHTS = load_file(hf_hub_download(MODEL, "model.safetensors"))
Array = NDArray[np.float32]


def linear(x: Array, name: str) -> Array:
    return x @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]


def norm(x: Array, name: str) -> Array:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
    return x * WEIGHTS[f"{name}.LayerNorm.weight"] + WEIGHTS[f"{name}.LayerNorm.bias"]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def embed(ids: list[int]) -> Array:
    words = WEIGHTS["embeddings.word_embeddings.weight"][ids]
    positions = WEIGHTS["embeddings.position_embeddings.weight"][: len(ids)]
    segment = WEIGHTS["embeddings.token_type_embeddings.weight"][0]
    return norm(words + segment + positions, "embeddings")


def attend(x: Array, name: str) -> Array:
    query, key, value = (
        linear(x, f"{name}.{part}").reshape(len(x), HEADS, -1).swapaxes(0, 1)
        for part in ("query", "key", "value")
    )
    scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)


def add_and_norm(residual: Array, x: Array, name: str) -> Array:
    return norm(residual + linear(x, f"{name}.dense"), name)


def encode(ids: list[int]) -> dict[str, Array]:
    saved = {}
    x = saved["embeddings"] = embed(ids)
    for n in range(BLOCKS):
        block = f"encoder.layer.{n}"
        mixed = attend(x, f"{block}.attention.self")
        x = saved[f"blk.{n}.attn"] = add_and_norm(x, mixed, f"{block}.attention.output")
        wide = saved[f"blk.{n}.up"] = linear(x, f"{block}.intermediate.dense")
        wide = saved[f"blk.{n}.gelu"] = gelu(wide)
        x = saved[f"blk.{n}.out"] = add_and_norm(x, wide, f"{block}.output")
    return saved


def main() -> None:
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.no_padding()
    ids = tokenizer.encode("A port agrees with its original, until it does not.").ids
    np.savez("tokens.npz", input_ids=[ids])
    np.savez("port.npz", **encode(ids))


if __name__ == "__main__":
    main()
