"""Reaching the Hugging Face Hub, without importing torch or transformers."""

from pathlib import Path

from opscope.errors import InputError
from opscope.inputs.packages import install_command


def hub_is_unreachable(name: str) -> bool:
    """Ask once. Left alone, the client retries for 20 s on each of many files, cached or not."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import HfHubHTTPError

    if Path(name).is_dir():
        return False
    try:
        HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HfHubHTTPError as error:
        return error.response.status_code >= 500
    except Exception:  # The types belong to whichever HTTP library the client is built on.
        return True
    return False


def hub_file(model_id: str, name: str) -> Path:
    """Return one small file of a model, from the cache if it is there."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise InputError(
            f"{model_id}: no such file, and fetching it needs the huggingface_hub package; "
            f"run {install_command('huggingface_hub')}, or give the path of its {name}"
        ) from error
    try:
        if isinstance(cached := try_to_load_from_cache(model_id, name), str):
            return Path(cached)
        if not hub_is_unreachable(model_id):
            return Path(hf_hub_download(model_id, name))
    except Exception as error:  # As above.
        raise InputError(
            f"{model_id}: no such file, and the Hugging Face Hub did not give its {name} "
            f"({type(error).__name__}); check the spelling, run hf auth login if the model is "
            "gated or private, or give the file's path"
        ) from error
    raise InputError(
        f"{model_id}: no such file, and the Hugging Face Hub cannot be reached; "
        f"check the network and HF_HUB_OFFLINE, or give the path of its {name}"
    )
