"""Serves distilgpt2, with --int8 as torch's quantize_dynamic leaves it.

docs/jobs/int8-no-faster.md finds out how much of it then runs in INT8.
"""

import argparse
import warnings

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def quantised(model: nn.Module, layers: set[str] | set[type]) -> nn.Module:
    """Return a copy with these layers, by path or by class, in dynamic INT8."""
    if "x86" not in torch.backends.quantized.supported_engines:
        torch.backends.quantized.engine = "qnnpack"
    with warnings.catch_warnings(action="ignore"):  # torch.ao says that it is deprecated.
        return torch.ao.quantization.quantize_dynamic(model, layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--int8", action="store_true")
    wants_int8 = parser.parse_args().int8

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if wants_int8:
        model = quantised(model, {nn.Linear})
    prompt = AutoTokenizer.from_pretrained(MODEL)(
        "Eight bits are faster. " * 6, return_tensors="pt"
    )
    with torch.no_grad():
        for _ in range(8):
            model(**prompt, logits_to_keep=1)


if __name__ == "__main__":
    main()
