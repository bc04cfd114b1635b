"""The pretrained models that faults are planted in, and what each is run on."""

import functools
from typing import Any

import torch
import transformers
from torch import nn

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
}
ENGLISH = [
    "The ferry left the harbour an hour late because of the thick fog.",
    "It rained all day.",
]
GERMAN = ["Die Fähre verließ den Hafen mit einer Stunde Verspätung.", "Es regnete den ganzen Tag."]


def load(name: str, dtype: str = "float32", attention: str = "sdpa") -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, loader = MODELS[name]
    model: nn.Module = getattr(transformers, loader).from_pretrained(
        repository, dtype=getattr(torch, dtype), attn_implementation=attention
    )
    return model.eval()


@functools.cache
def inputs_of(name: str) -> dict[str, torch.Tensor]:
    """One sentence for distilgpt2, a right-padded pair for the other text models."""
    if name == "dinov2":
        return {"pixel_values": picture()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0], padding_side="right")
    if name == "distilgpt2":
        return dict(tokenizer(ENGLISH[0], return_tensors="pt"))
    batch = functools.partial(tokenizer, padding=True, return_tensors="pt")
    if name != "t5":
        return dict(batch(ENGLISH))
    answer = batch([tokenizer.pad_token + text for text in GERMAN])  # T5 starts from its pad.
    return {
        **batch([f"translate English to German: {text}" for text in ENGLISH]),
        "decoder_input_ids": answer["input_ids"],
        "decoder_attention_mask": answer["attention_mask"],
    }


def picture(side: int = 112) -> torch.Tensor:
    """A sun over waves, in normalised colours. It is drawn so that no photo need be shipped."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, side)] * 2, indexing="ij")
    sky = torch.stack([y * 2 - 0.8, y + 0.2, 1.8 - y])
    sea = torch.stack([-1.2 - y / 2, -y, 1 - y]) + 0.4 * torch.sin(70 * y + 3 * torch.sin(20 * x))
    sun = torch.tensor([2.2, 1.8, -0.8]).view(3, 1, 1)
    scene = torch.where((x - 0.65) ** 2 + (y - 0.3) ** 2 < 0.02, sun, sky)
    return torch.where(y > 0.55, sea, scene)[None]


def run(name: str, model: nn.Module) -> Any:
    dtype = next(model.parameters()).dtype
    inputs = {
        key: value.to(dtype) if value.is_floating_point() else value
        for key, value in inputs_of(name).items()
    }
    with torch.no_grad():
        return model(**inputs)
