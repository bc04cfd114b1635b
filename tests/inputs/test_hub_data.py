"""Feeding a model from --data."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import transformers as tf
from inputs.tiny_checkpoints import (
    GPT2,
    IMAGE,
    T5,
    TEXT,
    TOKENS,
    WAVE,
    WHISPER,
    loaded,
    said,
    save,
    save_tokenizer,
)
from PIL import Image
from safetensors.torch import save_file

from opscope.errors import InputError

GOOD_FILM, BAD = [2, 6, 8, 3], [2, 7, 3]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save(folder, "BertModel", TEXT)
    save_tokenizer(folder)
    return folder


def written(file, text):
    file.write_text(text, encoding="utf-8", newline="")
    return file


def token_rows(found):
    return [batch["input_ids"][0].tolist() for batch in found.batches]


def noise_picture(file):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    picture.save(file)
    return picture


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffgood film\r\n\r\n bad \r\n"),
        ("a.tsv", "sentence\tlabel\ngood film\t1\nbad\t0\n"),
        ("a.CSV", "Label; Text\n1;good film\n0;bad\n"),
        ("a.jsonl", '{"id": 1, "prompt": "good film"}\n{"id": 2, "prompt": "bad"}\n'),
        ("a.json", '[{"review": "good film"}, {"review": "bad"}]'),
        ("ids.jsonl", '{"input_ids": [2, 6, 8, 3]}\n{"input_ids": [2, 7, 3]}\n'),
        ("ids.csv", 'label,input_ids\n1,"[2, 6, 8, 3]"\n0,2 7 3\n'),
    ],
)
def test_every_form_of_text_gives_the_same_rows(bert, tmp_path, name, text):
    found = loaded(bert, data=written(tmp_path / name, text))
    assert token_rows(found) == [GOOD_FILM, BAD]
    assert found.description == f"2 rows of {name}"


def test_max_rows_takes_the_first_and_ignores_the_rest(bert, tmp_path):
    pq.write_table(pa.table({"text": ["good film", "bad", None]}), tmp_path / "a.parquet")
    found = loaded(bert, data=tmp_path / "a.parquet", max_rows=2)
    assert token_rows(found) == [GOOD_FILM, BAD]
    assert found.batches[1:][0]["input_ids"].tolist() == [BAD]
    assert found.description == "first 2 of 3 rows of a.parquet"


def test_a_pair_is_encoded_as_the_tokenizer_does(bert, tmp_path):
    data = written(tmp_path / "a.csv", "hypothesis,premise\nbad,good film\n")
    expected = tf.AutoTokenizer.from_pretrained(bert)("good film", "bad", return_tensors="pt")
    torch.testing.assert_close(loaded(bert, data=data).batches[0], dict(expected))


def test_long_rows_are_cut_and_reported_once(bert, tmp_path, capsys):
    data = written(tmp_path / "a.txt", "bad\n" + ("good " * 20 + "\n") * 2)
    assert token_rows(loaded(bert, data=data)) == [BAD, *[[2, *[6] * 10, 3]] * 2]
    [line] = said(capsys)
    assert "a.txt:row 2: 22 tokens cut to the 12" in line


def test_a_prompt_leaves_room_for_the_new_tokens(tmp_path):
    save(tmp_path, "GPT2LMHeadModel", GPT2)
    data = written(tmp_path / "a.jsonl", f'{{"input_ids": {[5] * 30}}}')
    found = loaded(tmp_path, data=data, generate=4)
    assert found.run(found.batches[0]).shape == (1, 24)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n \n", "a.txt: the file is empty"),
        ("a.csv", "left,score\ngood,1\nbad,0\n", 'column "left" or "score"; name it "text"'),
        ("a.csv", "text,label\ngood,1\n,0\n", 'a.csv:3: "text" is empty'),
        ("a.jsonl", '{"input_ids": [1, 99]}', "a.jsonl:1: token 99 is outside .* 0 to 10"),
        ("a.jsonl", '{"input_ids": [1.5]}', r'a.jsonl:1: "input_ids" is \[1.5\]; write whole'),
        ("a.png", "", "a.png: this is image input, but the model takes text"),
        ("a.pt", "", r"a.pt: \.pt files are not read"),
        ("a.npz", "text", "a.npz: cannot read tensors"),
        ("a.safetensors", "text", "a.safetensors: cannot read tensors"),
    ],
)
def test_bad_data_gets_its_place_and_a_fix(bert, tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        loaded(bert, data=written(tmp_path / name, text))


def test_text_needs_a_tokenizer(tmp_path):
    save(tmp_path, "BertModel", TEXT)
    with pytest.raises(InputError, match=r"has no tokenizer .* an input_ids column"):
        loaded(tmp_path, data=written(tmp_path / "a.txt", "good"))


def test_pictures_go_through_the_models_processor(tmp_path):
    save(tmp_path, "ViTModel", IMAGE)
    processor = tf.ViTImageProcessorPil(size={"height": 16, "width": 16}, image_mean=0.2)
    processor.save_pretrained(tmp_path)
    (tmp_path / "set").mkdir()
    expected = dict(processor(noise_picture(tmp_path / "set/a.png"), return_tensors="pt"))
    table = written(tmp_path / "set/all.csv", "file,text\na.png,a cat\nall.csv,no picture\n")
    for data in (tmp_path / "set/a.png", table):
        torch.testing.assert_close(loaded(tmp_path, data=data).batches[0], expected)
    with pytest.raises(InputError, match=r"all\.csv:3: cannot read the image"):
        loaded(tmp_path, data=table).batches[1]
    with pytest.raises(InputError, match=r'all\.csv:2: "b\.png" is not a file'):
        loaded(tmp_path, data=written(table, "image,label\nb.png,1\n"))


def test_the_sample_feeds_the_tower_that_the_data_does_not(tmp_path, capsys):
    save(tmp_path, "CLIPModel", {"text_config": TEXT | TOKENS, "vision_config": IMAGE})
    noise_picture(tmp_path / "a.jpg")
    found = loaded(tmp_path, data=tmp_path / "a.jpg")
    assert found.description == "1 row of a.jpg, with built-in sample text"
    assert found.run(found.batches[0]).logits_per_image.shape == (1, 1)
    assert "no image processor" in said(capsys)[0]


def test_audio_is_mixed_and_resampled_without_aliasing(tmp_path):
    def tone(pitch_hz, rate_hz):
        return np.sin(2 * np.pi * pitch_hz * np.arange(rate_hz) / rate_hz)

    save(tmp_path, "Wav2Vec2ForCTC", WAVE)
    stereo = np.stack([tone(440, 44100), tone(12000, 44100)], axis=1)
    soundfile.write(tmp_path / "a.wav", stereo, 44100, subtype="FLOAT")
    [batch] = loaded(tmp_path, data=tmp_path / "a.wav").batches
    np.testing.assert_allclose(batch["input_values"][0], tone(440, 16000) / 2, atol=1e-4)


def test_long_audio_goes_through_the_extractor_and_is_cut(tmp_path, capsys):
    save(tmp_path, "WhisperModel", WHISPER)
    sound = np.random.default_rng(0).uniform(-1, 1, 24000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 16000, subtype="FLOAT")
    data = written(tmp_path / "a.jsonl", '{"audio": "a.wav", "text": "a transcript"}')
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        loaded(tmp_path, data=data)
    extractor = tf.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
    extractor.save_pretrained(tmp_path)
    expected = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
    assert torch.equal(loaded(tmp_path, data=data).batches[0]["input_features"], expected)
    assert "1.5 s of audio cut to the 1 s" in said(capsys)[0]


def test_tensors_are_split_into_rows(bert, tmp_path):
    ids = np.array([[2, 6, 3], BAD], dtype=np.uint16)
    np.savez(tmp_path / "a.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    found = loaded(bert, data=tmp_path / "a.npz")
    assert token_rows(found) == ids.tolist()
    assert found.run(found.batches[1]).last_hidden_state.shape == (1, 3, 16)


def test_tensors_of_one_example_get_a_row_axis_and_decoder_input(tmp_path):
    save(tmp_path, "T5Model", T5)
    save_file({"input_ids": torch.tensor([5, 6, 1])}, tmp_path / "a.safetensors")
    [batch] = loaded(tmp_path, data=tmp_path / "a.safetensors").batches
    assert batch["decoder_input_ids"].tolist() == [[0, 5, 6]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "has no tensors"),
        ({"input_id": [[1]]}, '"input_id" is no argument of BertModel; closest is "input_ids"'),
        ({"input_ids": [[1], [2]], "attention_mask": [[1]]}, "the same number of rows"),
        ({"input_ids": [[1.0]]}, "save it as integers"),
        ({"input_ids": [[-1]]}, "token -1 is outside"),
        ({"input_ids": [[1] * 13]}, "13 tokens a row, but the model has room for 12"),
        ({"input_ids": np.zeros((0, 3), int)}, "so empty"),
        ({"input_ids": np.array([{}])}, "it is not plain arrays"),
    ],
)
def test_bad_tensors(bert, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        loaded(bert, data=tmp_path / "a.npz")


def test_input_that_the_model_rejects_is_one_message(tmp_path):
    save(tmp_path, "ViTModel", IMAGE)
    np.savez(tmp_path / "a.npz", pixel_values=np.zeros((1, 3, 8, 8)))
    found = loaded(tmp_path, data=tmp_path / "a.npz")
    with pytest.raises(InputError, match=r"failed on 1 row of a\.npz \(pixel_values \[1, 3, 8, 8"):
        found.run(found.batches[0])
