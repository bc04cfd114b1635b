"""Models of the Llama family as Hugging Face folders and as GGUF files, and where llama.cpp is."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def llama_program(name):
    """Return the path of one of llama.cpp's programs, or skip the test."""
    chosen = os.environ.get("OPSCOPE_LLAMA_BIN")
    local = Path(__file__).parents[1] / ".venv-llama" / "bin"
    found = shutil.which(name, path=chosen or f"{local}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        pytest.skip(f"{name} is not in $OPSCOPE_LLAMA_BIN, .venv-llama/bin or the PATH")
    return found


def tiny_llama(folder, family="llama", **settings):
    """Save a model with random weights and a tokenizer of single bytes; return the folder."""
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    bpe = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("t", "h")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(_SPECIAL_TOKENS)
    hf.PreTrainedTokenizerFast(tokenizer_object=bpe).save_pretrained(folder)

    sizes = {
        "vocab_size": len(words),
        "num_hidden_layers": 3,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms of all ones and biases of zeros would hide mix-ups.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return Path(folder)


def smollm2_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def write_gguf(folder, file, kind="F32", damage=None, **settings):
    """Convert a Hugging Face folder, as llama.cpp's own converter does; return the file.

    `kind` is a type that the gguf package can write, as F16, Q8_0 or Q4_0. `damage` maps weights'
    names in Hugging Face to functions of their values; `settings` override the config's.
    """
    from safetensors.torch import load_file

    config = json.loads((Path(folder) / "config.json").read_text())
    config |= (config.get("rope_parameters") or {}) | settings
    architecture = config["model_type"].replace("mistral", "llama")
    writer = gguf.GGUFWriter(file, architecture)
    _add_sizes(writer, config)
    if architecture == "granite":
        writer.add_logit_scale(1.0)
    _add_tokenizer(writer, Path(folder), config)

    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(Path(folder) / "model.safetensors").items():
        values = tensor.float().numpy()
        if damage and name in damage:
            values = damage[name](values.copy())
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            # This architecture rotates neighbours, where Hugging Face rotates a head's halves.
            halves = values.reshape(count, 2, -1, *values.shape[1:])
            values = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
        stored_as = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            gguf.quantize(values, stored_as),
            raw_dtype=stored_as,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(file)


def quantise(source, file, kind):
    """For the types that only llama.cpp can write, as Q4_K_M."""
    command = [llama_program("llama-quantize"), source, file, kind, "1"]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    return Path(file)


def _add_sizes(writer, config):
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer, folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    words = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if word in special else gguf.TokenType.NORMAL for word in words]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)
