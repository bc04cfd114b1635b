"""Small random Hugging Face models, saved as a user's folder would be."""

import copy
import json

import torch
import transformers as tf

from opscope.inputs.hub import load
from opscope.inputs.model_request import ModelRequest

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "the", "."]
BLOCKS = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TEXT = BLOCKS | {"vocab_size": len(WORDS), "max_position_embeddings": 12}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = BLOCKS | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = TOKENS | {
    "vocab_size": 11,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "decoder_start_token_id": 1,
}
WHISPER = SEQ2SEQ | {
    "num_mel_bins": 10,
    "max_source_positions": 50,
    "max_target_positions": 12,
    "begin_suppress_tokens": None,
}
WAVE = BLOCKS | {
    "conv_dim": (8, 8),
    "conv_kernel": (20, 20),
    "conv_stride": (20, 20),
    "num_conv_pos_embedding_groups": 2,
}
GPT2 = TOKENS | {"vocab_size": 11, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24}
T5 = {"vocab_size": 11, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def save(folder, class_name, settings):
    torch.manual_seed(1)
    model_class = getattr(tf, class_name)
    model = model_class(model_class.config_class(**copy.deepcopy(settings))).eval()
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    tokenizer = tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def loaded(name, **options):
    return load(ModelRequest(str(name), **options))


def said(capsys):
    """The lines that opscope wrote, without those of the test's own use of transformers."""
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("opscope:")]


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
