"""Saved folders: loading them, editing their plans, and damage."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from tuning_models import bert, fake_clock, llama, mlp, precisions, resnet, tokens, vectors

import opscope
from opscope import InputError

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(autouse=True)
def _clock_and_no_gradients(monkeypatch):
    fake_clock(monkeypatch)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def saved_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    bert().save_pretrained(folder / "source")
    with pytest.MonkeyPatch.context() as monkeypatch:
        fake_clock(monkeypatch)
        tuned = opscope.tune(type(bert()).from_pretrained(folder / "source"), tokens(2))
    return tuned, tuned.save(folder / "tuned")


@pytest.fixture
def folder(saved_bert, tmp_path):
    return shutil.copytree(saved_bert[1], tmp_path / "tuned")


def set_plan(folder, settings, *paths):
    lines = ["edit:", "  enabled: true", f"  layers: {{paths: {json.dumps(paths)}}}"]
    (folder / "plan.yaml").write_text(
        "\n".join([*lines, f"  SetPrecision: {{enabled: true, {settings}}}"])
    )


@pytest.mark.parametrize("make", [llama, resnet, lambda: llama().bfloat16()])
def test_a_hugging_face_model_comes_back_exactly(make, tmp_path):
    inputs = [{"pixel_values": torch.randn(2, 3, 32, 32)}] if make is resnet else tokens(1)
    tuned = opscope.tune(make(), inputs)
    loaded = opscope.load_model(tuned.save(tmp_path))
    assert type(loaded) is type(tuned.model)
    assert torch.equal(loaded(**inputs[0]).logits, tuned.model(**inputs[0]).logits)


@pytest.mark.parametrize("isa", ["avx2", "torch"])
def test_it_loads_in_a_new_process_on_another_instruction_set(saved_bert, tmp_path, isa):
    tuned, folder = saved_bert
    save_file(batch := tokens(1)[0], tmp_path / "in.safetensors")
    program = (
        "import sys, opscope, safetensors.torch as s, torch; torch.set_grad_enabled(False); "
        "logits = opscope.load_model(sys.argv[1])(**s.load_file('in.safetensors')).logits; "
        "s.save_file({'logits': logits}, 'out.safetensors')"
    )
    environment = os.environ | {"OPSCOPE_ISA": isa, "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-c", program, folder], cwd=tmp_path, env=environment, check=True
    )
    logits = load_file(tmp_path / "out.safetensors")["logits"]
    torch.testing.assert_close(logits, tuned.model(**batch).logits, atol=0.05, rtol=0)


def test_another_model_takes_an_instance_and_leaves_it_alone(tmp_path):
    tuned, inputs = opscope.tune(mlp(), vectors()), vectors(1)[0]
    tuned.save(tmp_path)
    blank = mlp()
    for parameter in blank.parameters():
        parameter.zero_()
    assert torch.equal(opscope.load_model(tmp_path, blank)(inputs), tuned.model(inputs))
    assert not any(parameter.any() for parameter in blank.parameters())
    with pytest.raises(InputError, match="pass an instance of it"):
        opscope.load_model(tmp_path)
    with pytest.raises(InputError, match='has an op "6", and this Sequential has none'):
        opscope.load_model(tmp_path, mlp(depth=3))
    with pytest.raises(InputError, match="codes"):
        opscope.load_model(tmp_path, mlp(width=32))


def test_the_plan_is_a_rules_file_that_emulates_the_tuned_model(tmp_path):
    model, inputs = mlp(depth=1), vectors()
    (tuned := opscope.tune(model, inputs)).save(tmp_path / "tuned")
    with opscope.rules(model, tmp_path / "tuned" / "plan.yaml", tmp_path / "run"):
        emulated = model(inputs[0])
    real = tuned.model(inputs[0])
    assert (emulated - real).norm() < 0.1 * (model(inputs[0]) - real).norm()


def test_under_the_rules_a_plans_embeddings_are_not_taken_for_slips(saved_bert, tmp_path, capsys):
    with opscope.rules(model := bert(), saved_bert[1] / "plan.yaml", tmp_path / "run"):
        model(**tokens(1)[0])
    said = capsys.readouterr().err
    assert "embeddings and convolutions keep their precision here" in said
    assert "matches no layer" not in said


def test_nothing_is_overwritten_without_force(saved_bert, folder):
    tuned, original = saved_bert
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already holds a tuned model"):
        tuned.save(folder)
    with pytest.raises(InputError, match="is not part of a tuned model"):
        tuned.save(original.parent / "source", force=True)
    tuned.save(folder, force=True)
    assert {f.name for f in folder.iterdir()} == {
        "notes.txt",
        *(f.name for f in original.iterdir()),
    }


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip(file):
    content = bytearray(file.read_bytes())
    content[-20] ^= 0x81
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
@pytest.mark.parametrize("name", ["tuned.safetensors", "config.json", "tuning.json", "plan.yaml"])
def test_damage_is_an_error_that_names_the_file(folder, name, damage):
    damage(folder / name)
    with pytest.raises(InputError, match=name):
        opscope.load_model(folder)


def test_a_newer_version_is_refused(folder):
    manifest = json.loads((folder / "tuning.json").read_text())
    (folder / "tuning.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*upgrade opscope"):
        opscope.load_model(folder)


class TestEditedPlans:
    def test_raising_ops_takes_their_weights_from_the_source(self, folder, capsys):
        set_plan(folder, "precision: fp32", "classifier")
        batch = tokens(1)[0]
        ours = opscope.load_model(folder)(**batch).logits
        torch.testing.assert_close(ours, bert()(**batch).logits, atol=1e-4, rtol=0)
        assert "the saved scores do not apply" in capsys.readouterr().err

    def test_the_source_is_loaded_as_the_class_that_was_tuned(self, saved_bert, tmp_path):
        bare = type(bert("BertModel")).from_pretrained(saved_bert[1].with_name("source"))
        opscope.tune(bare, tokens(1)).save(tmp_path)
        set_plan(tmp_path, "precision: fp32", "pooler.dense")
        ours, theirs = (m(**tokens(1)[0])[0] for m in (opscope.load_model(tmp_path), bare))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    def test_raising_a_convolution_brings_its_batch_norm_back(self, tmp_path):
        model, pictures = resnet(), torch.randn(2, 3, 32, 32)
        opscope.tune(model, [pictures]).save(tmp_path)
        set_plan(tmp_path, "precision: fp32", "classifier")
        ours = opscope.load_model(tmp_path, model)(pictures).logits
        torch.testing.assert_close(ours, model(pictures).logits, atol=1e-4, rtol=0)

    def test_other_weights_are_not_taken_for_the_original(self, tmp_path):
        opscope.tune(model := mlp(), vectors()).save(tmp_path)
        set_plan(tmp_path, "precision: int8", "0", "2", "4")
        model[6].weight[0, 0] += 1
        with pytest.raises(InputError, match='edit to "6" needs its original weights'):
            opscope.load_model(tmp_path, model)

    @pytest.mark.parametrize(
        "settings",
        [
            "precision: weight_only",
            "precision: int8, mode: static, activation_granularity: per_tensor, "
            "activation_range: [-1.0, 1.0]",
        ],
    )
    def test_activations_change_without_the_original(self, tmp_path, settings):
        inputs = vectors()
        (tuned := opscope.tune(mlp(), inputs)).save(tmp_path)
        set_plan(tmp_path, settings, "0", "2", "4", "6")
        blank = nn.Sequential(*(type(m)(64, 64) if hasattr(m, "bias") else m for m in mlp()))
        ours = opscope.load_model(tmp_path, blank)(inputs[0])
        built = opscope.tune(mlp(), inputs, plan=tmp_path / "plan.yaml")
        assert torch.equal(ours, built.model(inputs[0]))
        assert not torch.equal(ours, tuned.model(inputs[0]))
        assert built.report["trials"] == []

    def test_what_needs_calibration_is_refused_but_can_be_built(self, folder):
        set_plan(folder, "precision: int8, smoothing: 0.5", "*.dense")
        with pytest.raises(InputError, match=re.escape("needs calibration data")):
            opscope.load_model(folder)
        built = precisions(opscope.tune(bert(), tokens(1), plan=folder / "plan.yaml"))
        assert all((p == "int8") == path.endswith(".dense") for path, p in built.items())


def test_the_sample_of_version_1_loads():
    model, inputs = mlp(width=8, depth=2), vectors(1, width=8)[0]
    loaded = opscope.load_model(SAMPLES / "tuned-v1", model)
    assert loaded[0].choice.precision == "int8"
    torch.testing.assert_close(loaded(inputs), model(inputs), atol=0.02, rtol=0)


def test_a_newer_unfinished_search_is_refused(tmp_path):
    state = json.loads((SAMPLES / "search-v1" / "search.json").read_text())
    (tmp_path / "search.json").write_text(json.dumps(state | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*upgrade opscope"):
        opscope.tune(mlp(), vectors(), workspace=tmp_path)


def test_the_sample_of_an_unfinished_search_is_read(tmp_path):
    shutil.copy(SAMPLES / "search-v1" / "search.json", tmp_path)
    with pytest.raises(InputError, match="its unfinished search differs in the model"):
        opscope.tune(mlp(), vectors(), workspace=tmp_path)
