"""What cannot be loaded, and what must not be run."""

import http.server
import shutil
import socket
import sys
import threading
import types

import huggingface_hub
import pytest
import torch
import transformers as tf
from inputs.tiny_checkpoints import IMAGE, T5, TEXT, WAVE, edit_config, loaded, save

from opscope.errors import InputError
from opscope.inputs.hub_files import hub_file

CUSTOM_CODE = """
from pathlib import Path
from transformers import BertConfig, BertModel

Path({marker!r}).touch()

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertModel):
    config_class = OwnConfig
"""


def use_hub(monkeypatch, port):
    address = f"http://127.0.0.1:{port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(tf.utils.hub, "hf_api", huggingface_hub.HfApi)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "model", "BertModel", TEXT)
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4"}, '--dtype "int4" is not a dtype .*; use float32, bfloat16'),
        ({"device": "gpu"}, '--device "gpu": .* no such device here; use cpu'),
        ({"device": "cuda:99"}, '--device "cuda:99": .* no such device here; use cpu'),
        ({"generate": 0}, "--generate 0: give 1 or more"),
        ({"max_rows": -1}, "--max-rows -1: give 1 or more"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_is_looked_for(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "absent", **options)


def test_a_path_that_is_no_model_folder(folder):
    for path, message in [
        (folder / "absent", "no such folder"),
        (folder / "config.json", "is a file; give the folder"),
        (folder.parent, f"has no config.json; did you mean {folder}"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded(path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no PyTorch weights"),
        ("model.safetensors", "cut short", "cannot load its weights: .* save it again"),
        ("config.json", "{", "cannot load its config.json: .*not a valid JSON"),
        ("config.json", "{}", 'no config.json with a "model_type"'),
        ("config.json", '{"model_type": "novel"}', 'does not know the model type "novel"'),
        ("tokenizer.json", "{", "cannot load its tokenizer"),
    ],
)
def test_a_damaged_folder(folder, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(InputError, match=message) as raised:
        loaded(folder)
    assert "\n" not in str(raised.value)


def test_weights_of_another_shape(folder):
    edit_config(folder, vocab_size=20)
    with pytest.raises(InputError, match=r"is \[11, 16\] in the weights but \[20, 16\] by config"):
        loaded(folder)


@pytest.mark.parametrize("model_type", ["own", "bert"])
def test_a_repositorys_code_does_not_run_unasked(folder, tmp_path, model_type):
    (folder / "own.py").write_text(CUSTOM_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_config(folder, model_type=model_type, architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(InputError, match=r"was not run; .* add --trust-remote-code"):
        loaded(folder)
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_runs_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder / "own.py").write_text(CUSTOM_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=classes)
    found = loaded(folder, trust_remote_code=True)
    assert type(found.model).__name__ == "OwnModel"
    assert found.run(found.batches[0]).last_hidden_state.shape == (1, 12, 16)


def test_code_in_a_part_of_the_model_is_refused_without_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    save(tmp_path, "BertModel", TEXT)
    (tmp_path / "own.py").write_text(CUSTOM_CODE.format(marker=str(tmp_path / "ran")))
    edit_config(
        tmp_path,
        model_type="encoder-decoder",
        architectures=["EncoderDecoderModel"],
        encoder=TEXT | {"model_type": "bert"},
        decoder=TEXT | {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}},
    )
    with pytest.raises(InputError, match="add --trust-remote-code"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_a_kernel_to_download(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    edit_config(folder, attn_implementation="someone/attention")
    assert loaded(folder).model.config._attn_implementation == "sdpa"


def test_pickled_weights_load_only_if_they_are_plain_tensors(folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    weights = loaded(folder).model.state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(loaded(folder).model.state_dict(), weights)
    torch.save(weights | {"extra": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="could run code and is never loaded"):
        loaded(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "Hub has no such model or refuses it; check the spelling"),
        (403, "GatedRepo", "the model is gated; ask for access"),
    ],
)
def test_the_hub_refuses(monkeypatch, status, code, message):
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port)
        try:
            with pytest.raises(InputError, match=message):
                loaded("someone/model")
        finally:
            server.shutdown()


def test_without_a_network_the_cache_answers_at_once(folder, tmp_path, monkeypatch):
    commit = "0" * 40
    cached = tmp_path / "cache" / "models--someone--cached"
    shutil.copytree(folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("waited to retry"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, deaf.getsockname()[1])
        assert type(loaded("someone/cached").model) is tf.BertModel
        with pytest.raises(InputError, match=r"Hub cannot be reached.*check the network"):
            loaded("someone/model")
        assert hub_file("someone/cached", "config.json").is_file()
        with pytest.raises(InputError, match=r"Hub cannot be reached.*give the path of its config"):
            hub_file("someone/model", "config.json")
        # As --hf-config leaves the cache.
        (cached / "snapshots" / commit / "model.safetensors").unlink()
        with pytest.raises(InputError, match=r"Hub cannot be reached.*hf download someone/cached"):
            loaded("someone/cached")


def forget_the_loaders(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opscope.inputs.hub.")]:
        monkeypatch.delitem(sys.modules, name)


def test_the_extra_is_not_installed(folder, monkeypatch):
    forget_the_loaders(monkeypatch)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"transformers package; run pip install 'transformers>="):
        loaded(folder)


def test_transformers_is_too_old(folder, monkeypatch):
    forget_the_loaders(monkeypatch)
    old = types.ModuleType("transformers")
    old.__version__ = "4.57.1"
    monkeypatch.setitem(sys.modules, "transformers", old)
    with pytest.raises(
        InputError, match=r"transformers 4\.57\.1: .*run pip install 'transformers>="
    ):
        loaded(folder)


@pytest.mark.parametrize(
    ("module", "package", "model", "settings", "file"),
    [
        ("PIL", "pillow", "ViTModel", IMAGE, "a.png"),
        ("soundfile", "soundfile", "Wav2Vec2Model", WAVE, "a.wav"),
    ],
)
def test_a_reader_is_not_installed(tmp_path, monkeypatch, module, package, model, settings, file):
    save(tmp_path, model, settings)
    (tmp_path / file).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        InputError, match=f"needs the {package} package; run pip install '{package}"
    ):
        loaded(tmp_path, data=tmp_path / file)


@pytest.mark.parametrize("package", ["sentencepiece", "protobuf"])
def test_a_sentencepiece_file_cannot_be_read(tmp_path, monkeypatch, package):
    save(tmp_path, "T5Model", T5)
    (tmp_path / "spiece.model").write_bytes(b"unread")
    monkeypatch.setattr(tf.utils.import_utils, f"is_{package}_available", lambda: False)
    with pytest.raises(InputError, match=f"tokenizer needs the {package} package; run pip install"):
        loaded(tmp_path)


@pytest.mark.skipif(tf.utils.is_timm_available(), reason="timm is installed")
def test_another_package_is_not_installed(folder):
    (folder / "config.json").write_text(
        '{"model_type": "timm_wrapper", "architecture": "resnet18"}'
    )
    with pytest.raises(InputError, match="run pip install timm"):
        loaded(folder)
