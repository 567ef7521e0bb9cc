"""`normops profile NAME`."""

import importlib.util
import json
from unittest import mock

import pytest
import torch
from test_cli import run
from typer.testing import CliRunner

from normops.benchmark import timing
from normops.cli import app, hub
from normops.profiling import measuring

QUICK = ["--device", "cpu", "--seconds", "0", "--batch", "2"]
TEXT = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION = TEXT | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 40, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 1}
SEQ2SEQ |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(measuring, "_PROFILED_STEPS", 1)


def saved_config(folder, architecture, settings):
    kind = getattr(pytest.importorskip("transformers"), architecture)
    kind.config_class(architectures=[architecture], **settings).save_pretrained(folder)
    return folder


def test_a_timm_model(tmp_path):
    pytest.importorskip("timm")
    options = ["--train", "--image-size", "32x48", "--layout", "NHWC", "--json", tmp_path / "out.json"]
    code, output = run("profile", "Test-ResNet", *QUICK, *options)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert code == 0
    assert all(words in output for words in ("random float32 weights", "forward and backward", "step time"))
    assert (saved["inputs"], saved["environment"]["torch"]) == ({"input": [2, 3, 32, 48]}, torch.__version__)
    (norm,) = saved["norms"]
    assert norm["calls"] == norm["on_kernel"] >= norm["fused"] > 0


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_random_weights_silence_no_residual_branch(name, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setattr(
        importlib.import_module("normops.cli.profile"), "measure", measure := mock.Mock(side_effect=RuntimeError)
    )
    run("profile", name, *QUICK)
    assert min(parameter.abs().max() for parameter in measure.call_args.args[0].parameters()) > 1e-3


@pytest.mark.downloads
def test_a_pretrained_model_as_json_on_standard_output():
    pytest.importorskip("transformers")
    name = "https://huggingface.co/distilbert/distilgpt2"
    result = CliRunner().invoke(app, ["profile", name, *QUICK, "--tokens", "2", "--json", "-"])
    saved = json.loads(result.stdout)
    assert (saved["weights"], saved["step"], saved["norms"][0]["on_kernel"]) == ("pretrained", "forward", 13)
    assert saved["largest_difference"] < 1e-4 * saved["largest_output"]
    assert "step time" in result.stderr


@pytest.mark.parametrize(
    ("architecture", "settings", "inputs"),
    [
        ("ViTModel", VISION, ["pixel_values"]),
        ("BartForSequenceClassification", SEQ2SEQ, ["input_ids", "decoder_input_ids"]),
        ("WhisperModel", SEQ2SEQ | {"max_source_positions": 4}, ["input_features", "decoder_input_ids"]),
        ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, ["input_ids", "pixel_values"]),
    ],
)
def test_each_kind_of_model_gets_input_that_it_takes(tmp_path, architecture, settings, inputs):
    loaded = hub.load(str(saved_config(tmp_path, architecture, settings)), False, torch.float32, hub.Size(2, 5, None))
    assert list(loaded.kwargs) == inputs
    assert loaded.model(**loaded.kwargs)[0].shape[0] == 2


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--pretrained"], 2, "--random-weights"),  # the directory has no weights
        (["--random-weights", "--tokens", "513"], 2, "takes at most 512 tokens"),
        (["--image-size", "3x8x8"], 2, "is not a size such as 224"),
        (["--dtype", "bf16,fp32"], 2, "names more than one"),
        (["--json", "/no/such/folder/out.json"], 2, "cannot write"),
        (["--tokens", "4", "--json", "/dev/full"], 1, "step time"),
    ],
)
def test_trouble_ends_in_a_message(tmp_path, monkeypatch, options, code, message):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    outcome, output = run("profile", saved_config(tmp_path, "BertModel", TEXT), *QUICK, *options)
    assert outcome == code
    assert message in output


@pytest.mark.parametrize(
    ("name", "advice"), [("resnet50", "timm transformers"), ("timm/resnet50.a1_in1k", "timm"), ("a/b", "transformers")]
)
def test_a_missing_library_is_named(monkeypatch, name, advice):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name in ("timm", "transformers") else find_spec(name)
    )
    code, output = run("profile", name)
    assert code == 2
    assert output.endswith(f"pip install {advice}")
