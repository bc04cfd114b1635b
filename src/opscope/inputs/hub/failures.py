"""Turning what transformers and the Hub raise into one message with a fix."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.packages import install_command, missing_package
from opscope.messages import gist

_NO_WEIGHTS = re.compile(r"(no|have a) file named (model\.safetensors|pytorch_model\.bin)")


def needs_trust(name: str) -> InputError:
    return InputError(
        f"--model {name} needs Python code from its own repository, which was not run; "
        "read that code, and add --trust-remote-code if you trust it"
    )


@contextlib.contextmanager
def explained(name: str, part: str, is_offline: bool = False) -> Iterator[None]:
    """Explain any failure to load `part` of a model. The libraries raise every type there is."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise _explain(name, part, error, is_offline) from error


def _explain(name: str, part: str, error: Exception, is_offline: bool) -> InputError:
    place = f"--model {name}"
    if isinstance(error, ImportError):
        return missing_package(place, error)
    if "trust_remote_code" in str(error):
        return needs_trust(name)
    if is_offline and _NO_WEIGHTS.search(str(error)):  # Its config alone was cached.
        return InputError(f"{place}: {_unreachable(name)}")
    problem = _hub_problem(name, error) or _file_problem(error)
    if problem is None:
        again = "restore or save it again" if Path(name).is_dir() else "download it again"
        problem = f"cannot load its {part}: {gist(error)}; if a file is damaged, {again}"
    return InputError(f"{place}: {problem}")


def _hub_problem(name: str, error: BaseException) -> str | None:
    from huggingface_hub import errors

    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)

    def caused_by(*types: type[BaseException]) -> bool:
        return any(isinstance(cause, types) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return f"the model is gated; ask for access at https://hf.co/{name}, then run hf auth login"
    statuses = {c.response.status_code for c in causes if isinstance(c, errors.HfHubHTTPError)}
    if statuses & {401, 403, 404}:
        return (
            "no such folder, and the Hugging Face Hub has no such model or refuses it; "
            "check the spelling, or run hf auth login if it is private"
        )
    if statuses or caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        return _unreachable(name)
    return None


def _unreachable(name: str) -> str:
    return (
        "the Hugging Face Hub cannot be reached, and the model is neither cached nor a folder; "
        f"check the network and HF_HUB_OFFLINE, or run hf download {name} --local-dir FOLDER "
        "on another machine and give that folder"
    )


def _file_problem(error: Exception) -> str | None:
    text = str(error)
    if _NO_WEIGHTS.search(text):
        return "it has no PyTorch weights; it needs model.safetensors, as save_pretrained() writes"
    if "Weights only load failed" in text:
        return (
            "its weights are damaged, or a pickle of more than tensors, which could run code "
            "and is never loaded; save them as model.safetensors"
        )
    if found := re.search(r"has model type `(.*?)`", text):
        return (
            f'transformers does not know the model type "{found[1]}"; '
            "check config.json, or run pip install --upgrade transformers"
        )
    # Unable to read a SentencePiece file, transformers takes it for one of tiktoken's.
    if re.search("sentencepiece|tiktoken", text, re.I) and (package := _missing_reader()):
        return f"its tokenizer needs the {package} package; run {install_command(package)}"
    if "`model_type` key" in text:
        return 'it has no config.json with a "model_type"; give a model saved by transformers'
    return None


def _missing_reader() -> str | None:
    from transformers.utils import import_utils

    if not import_utils.is_sentencepiece_available():
        return "sentencepiece"
    return None if import_utils.is_protobuf_available() else "protobuf"
