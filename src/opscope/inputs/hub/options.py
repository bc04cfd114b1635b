"""Checking a request for everything that can be known before a download."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), torch.float64),
}
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Options:
    name: str
    data: Path | None
    dtype: torch.dtype | Literal["auto"]
    device: torch.device
    generate: int | None
    trust_remote_code: bool
    max_rows: int | None
    attention: str | None = None
    local_files_only: bool = False

    def kernel_choices(self) -> dict[str, Any]:
        """A config can name a Hub repository as its attention or experts kernel, which is code too.

        None selects transformers' default.
        """
        kernels = ("attn_implementation", "experts_implementation")
        choices: dict[str, Any] = {} if self.trust_remote_code else dict.fromkeys(kernels)
        if self.attention is not None:
            choices["attn_implementation"] = self.attention
        return choices


def check_options(request: ModelRequest) -> Options:
    for flag, count in (("--generate", request.generate), ("--max-rows", request.max_rows)):
        if count is not None and count < 1:
            raise InputError(f"{flag} {count}: give 1 or more, or leave {flag} out")
    return Options(
        dtype=_dtype("float32" if request.dtype is None else request.dtype),
        device=_device("cpu" if request.device is None else request.device),
        name=_name(request.name),
        data=None if request.data is None else _data(request.data.expanduser()),
        generate=request.generate,
        trust_remote_code=request.trust_remote_code,
        max_rows=request.max_rows,
        attention=None if request.attention is None else _attention(request.attention),
    )


def _dtype(typed: str) -> torch.dtype | Literal["auto"]:
    word = typed.strip().casefold().removeprefix("torch.")
    if word == "auto":
        return "auto"
    if word not in _DTYPES:
        raise InputError(
            f'--dtype "{typed}" is not a dtype to load a model in; '
            "use float32, bfloat16, float16, float64 or auto"
        )
    return _DTYPES[word]


def _attention(typed: str) -> str:
    # transformers takes any other name for a Hub repository, whose code it then runs.
    word = typed.strip().casefold().replace("-", "_")
    if word not in _ATTENTIONS:
        raise InputError(f'--attention "{typed}" is not known; use {", ".join(_ATTENTIONS)}')
    return word


def _device(typed: str) -> torch.device:
    present = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        kind = accelerator.type
        present += [kind, *(f"{kind}:{i}" for i in range(torch.accelerator.device_count()))]
    word = typed.strip().casefold()
    if word not in (*present, "cpu:0"):
        raise InputError(
            f'--device "{typed}": torch {torch.__version__} finds no such device here; '
            f"use {' or '.join(present)}"
        )
    return torch.device(word)


def _name(typed: str) -> str:
    path = Path(typed).expanduser()
    if typed and path.is_dir():
        if not (path / "config.json").is_file():
            inner = min(path.glob("*/config.json"), default=None)
            fix = f"did you mean {inner.parent}?" if inner else "save_pretrained() writes one"
            raise InputError(f"--model {typed}: the folder has no config.json; {fix}")
        return str(path)
    if path.is_file():
        raise InputError(
            f"--model {typed} is a file; give the folder that holds config.json and the weights"
        )
    if not _HUB_NAME.fullmatch(typed):
        raise InputError(
            f'--model "{typed}": no such folder; give a folder written by save_pretrained(), '
            "or a Hugging Face name such as distilbert/distilgpt2"
        )
    return typed


def _data(file: Path) -> Path:
    if file.is_dir():
        raise InputError(f"--data {file} is a folder; give a file, or a table of paths to files")
    if not file.exists():
        raise InputError(f"--data {file}: no such file; check the path")
    return file
