"""Loading models and running them on the built-in samples."""

import logging
import subprocess
import sys

import pytest
import torch
import transformers as tf
from inputs.tiny_checkpoints import (
    BLOCKS,
    GPT2,
    IMAGE,
    SEQ2SEQ,
    T5,
    TEXT,
    TOKENS,
    WAVE,
    WHISPER,
    WORDS,
    edit_config,
    loaded,
    said,
    save,
    save_tokenizer,
)
from safetensors.torch import load_file, save_file

from opscope.errors import InputError
from opscope.inputs.hub.samples import SENTENCE

BART = SEQ2SEQ | {"max_position_embeddings": 12}
TROCR = {
    "encoder": IMAGE | {"model_type": "vit"},
    "decoder": {"model_type": "trocr", "vocab_size": 11, "d_model": 16, "decoder_layers": 1},
}
TOWERS = {"text_config": TEXT | TOKENS, "vision_config": IMAGE}
LLAVA = {
    "text_config": TEXT | {"model_type": "llama", "max_position_embeddings": 64, "vocab_size": 12},
    "vision_config": IMAGE | {"model_type": "clip_vision_model"},
    "image_token_index": 11,
    "vision_feature_layer": -1,
}


@pytest.mark.parametrize(
    ("class_name", "settings", "shapes"),
    [
        ("BertForSequenceClassification", TEXT, {"input_ids": (1, 12)}),
        ("BertForMultipleChoice", TEXT, {"input_ids": (1, 2, 12)}),
        ("RobertaForMaskedLM", TEXT, {"input_ids": (1, 10)}),
        ("GPT2LMHeadModel", GPT2, {"input_ids": (1, 16)}),
        ("T5ForConditionalGeneration", T5, {"decoder_input_ids": (1, 16)}),
        ("T5ForSequenceClassification", T5, {"input_ids": (1, 16)}),
        ("BartForSequenceClassification", BART, {"input_ids": (1, 12)}),
        (
            "ViTModel",
            IMAGE | {"image_size": [16, 24], "num_channels": 5},
            {"pixel_values": (1, 5, 16, 24)},
        ),
        ("TimesformerModel", IMAGE | {"num_frames": 2}, {"pixel_values": (1, 2, 3, 16, 16)}),
        ("VisionEncoderDecoderModel", TROCR, {"pixel_values": (1, 3, 16, 16)}),
        ("CLIPModel", TOWERS, {"input_ids": (1, 12), "pixel_values": (1, 3, 16, 16)}),
        ("LlavaForConditionalGeneration", LLAVA, {"input_ids": (1, 16)}),
        ("Wav2Vec2ForCTC", WAVE, {"input_values": (1, 16000)}),
        ("WhisperForConditionalGeneration", WHISPER, {"input_features": (1, 10, 100)}),
        (
            "ASTModel",
            BLOCKS | {"num_mel_bins": 20, "max_length": 30},
            {"input_values": (1, 30, 20)},
        ),
    ],
)
def test_a_folder_of_only_config_and_weights_runs(tmp_path, class_name, settings, shapes):
    original = save(tmp_path, class_name, settings)
    found = loaded(tmp_path)
    [batch] = found.batches
    assert type(found.model) is type(original)
    assert not found.model.training
    assert {name: batch[name].shape for name in shapes} == shapes
    torch.testing.assert_close(found.run(batch)[0], original(**batch)[0])
    torch.testing.assert_close(loaded(tmp_path).batches[0], batch, rtol=0, atol=0)


def test_a_real_classifier_matches_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = loaded(name)
    inputs = tf.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    expected = tf.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    assert torch.equal(found.run(found.batches[0]).logits, expected)
    assert found.description == "built-in sample text, 18 tokens"


def test_a_real_speech_model_generates():
    found = loaded("openai/whisper-tiny", generate=3)
    prompt_tokens = 4
    assert found.run(found.batches[0]).shape == (1, prompt_tokens + 3)


def test_a_processor_puts_the_picture_into_the_prompt(tmp_path):
    save(tmp_path, "LlavaForConditionalGeneration", LLAVA)
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    tf.LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(tmp_path)
    found = loaded(tmp_path)
    assert (found.batches[0]["input_ids"] == len(WORDS)).sum() == 4
    assert found.run(found.batches[0]).image_hidden_states is not None


def test_a_tokenizer_too_large_for_the_model_is_not_used_for_the_sample(tmp_path):
    save(tmp_path, "BertModel", TEXT | {"vocab_size": 6})
    save_tokenizer(tmp_path)
    assert loaded(tmp_path).batches[0]["input_ids"].max() < 6


@pytest.mark.parametrize(
    ("typed", "dtype"),
    [
        (None, torch.float32),
        ("AUTO", torch.float16),
        (" BF16", torch.bfloat16),
        ("fp64", torch.float64),
    ],
)
def test_weights_and_float_inputs_take_the_dtype(tmp_path, typed, dtype):
    save(tmp_path, "CLIPModel", TOWERS).half().save_pretrained(tmp_path)
    found = loaded(tmp_path, dtype=typed, device="CPU")
    [batch] = found.batches
    assert found.model.dtype == batch["pixel_values"].dtype == dtype
    assert batch["input_ids"].dtype == torch.int64
    assert found.run(batch).logits_per_image.dtype == dtype


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        (None, "BertModel"),
        (["OurBertForTokenClassification"], "BertForTokenClassification"),
        (["Mystery"], "BertModel"),
        (["pipeline"], "BertModel"),
    ],
)
def test_a_missing_or_renamed_class_is_replaced_aloud(tmp_path, capsys, named, expected):
    save(tmp_path, "BertForTokenClassification", TEXT)
    edit_config(tmp_path, architectures=named)
    assert type(loaded(tmp_path).model).__name__ == expected
    assert said(capsys)[0].endswith(f"using {expected}")


def test_missing_weights_are_reported_and_the_same_in_every_run(tmp_path, capsys):
    save(tmp_path, "BertForSequenceClassification", TEXT)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: value.clone() for name, value in weights.items() if name != "classifier.weight"}
    save_file(kept, tmp_path / "model.safetensors")
    capsys.readouterr()
    state = torch.get_rng_state()
    first = loaded(tmp_path).model
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr() == (
        "",
        f"opscope: {tmp_path} lacks 1 weight of BertForSequenceClassification, "
        "initialised at random with a fixed seed: classifier.weight\n",
    )
    torch.manual_seed(99)
    assert torch.equal(loaded(tmp_path).model.classifier.weight, first.classifier.weight)


def test_the_settings_of_transformers_are_restored(tmp_path):
    save(tmp_path, "BertModel", TEXT)
    level = logging.getLogger("transformers").level
    loaded(tmp_path)
    assert logging.getLogger("transformers").level == level
    assert tf.logging.set_tqdm_hook(None) is None


def test_generation_is_greedy_whatever_the_checkpoint_prefers(tmp_path):
    original = save(tmp_path, "GPT2LMHeadModel", GPT2 | {"initializer_range": 1.0})
    tf.GenerationConfig(do_sample=True, num_beams=3, num_return_sequences=2).save_pretrained(
        tmp_path
    )
    found = loaded(tmp_path, generate=5)
    ids = found.batches[0]["input_ids"]
    for _ in range(5):
        ids = torch.cat([ids, original(ids).logits[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(found.run(found.batches[0]), ids)


def test_generation_does_not_stop_at_the_end_token(tmp_path):
    save(tmp_path, "GPT2LMHeadModel", GPT2)
    tf.GenerationConfig(eos_token_id=list(range(1, 11))).save_pretrained(tmp_path)
    found = loaded(tmp_path, generate=5)
    assert found.run(found.batches[0]).shape == (1, 16 + 5)


@pytest.mark.parametrize(
    ("class_name", "settings", "new_tokens", "length"),
    [
        ("GPT2Model", GPT2, 3, 19),
        ("GPT2LMHeadModel", GPT2, 23, 24),
        ("T5ForConditionalGeneration", T5, 3, 4),
        ("BartModel", BART, 11, 12),
        ("WhisperForConditionalGeneration", WHISPER, 3, 4),
    ],
)
def test_generation_makes_exactly_the_tokens_asked_for(
    tmp_path, class_name, settings, new_tokens, length
):
    save(tmp_path, class_name, settings)
    found = loaded(tmp_path, generate=new_tokens)
    assert found.run(found.batches[0]).shape == (1, length)


@pytest.mark.parametrize("class_name", ["BertModel", "BertForMaskedLM"])
def test_an_encoder_cannot_generate(tmp_path, class_name):
    save(tmp_path, class_name, TEXT)
    with pytest.raises(InputError, match=f"--generate 2: .* is a {class_name}, which cannot"):
        loaded(tmp_path, generate=2)


def test_too_many_new_tokens_are_refused_before_the_weights_are_read(tmp_path):
    tf.GPT2Config(**GPT2).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"--generate 24: the model has 24 positions.*at most 23"):
        loaded(tmp_path, generate=24)


def test_a_request_does_not_import_torch():
    code = "import sys, opscope.inputs.model_request; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
