"""A timm or Hugging Face model by name, and an input to call it with."""

import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import typer
from torch import Tensor, nn

_AUDIO_SAMPLES = 5 * 16_000  # five seconds, at the rate that speech models take
_NEGLIGIBLE_WEIGHT = 1e-4  # LayerScale starts at 1e-5 or 1e-6


class Size(NamedTuple):
    batch: int
    tokens: int
    image: tuple[int, int] | None  # height and width; None for the model's own


class Loaded(NamedTuple):
    model: nn.Module
    library: str
    pretrained: bool
    args: tuple[Tensor, ...]  # on the CPU, with any floats in float32
    kwargs: dict[str, Tensor]


def _refuse(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="NAME")


def _library(name: str, purpose: str) -> ModuleType:
    if importlib.util.find_spec(name) is None:
        raise _refuse(f"{purpose} needs {name}, which is not installed: pip install {name}")
    return importlib.import_module(name)


def load(name: str, pretrained: bool | None, dtype: torch.dtype, size: Size) -> Loaded:
    """By default a name that has weights gets them. A bare timm architecture has none, nor does a bare config.json."""
    name = re.sub(r"^(https?://)?(www\.)?(huggingface\.co|hf\.co)/|/tree/main/?$", "", name.strip())
    if (folder := Path(re.sub(r"^~(?=/|$)", lambda _: str(Path.home()), name))).joinpath("config.json").is_file():
        has_weights = any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())
        if pretrained and not has_weights:
            raise _refuse(f"{folder} has a config.json but no weights: pass --random-weights")
        return _from_transformers(str(folder), has_weights if pretrained is None else pretrained, dtype, size)
    if on_hub := re.fullmatch(r"hf[-_]hub:(.+)|(timm/.+)", name):
        return _from_timm(f"hf-hub:{on_hub[1] or on_hub[2]}".rstrip("/"), pretrained is not False, size)
    if "/" not in name:
        has_timm = importlib.util.find_spec("timm") is not None
        spelling = name.lower().replace("-", "_")
        if has_timm and _library("timm", name).is_model(spelling):
            return _from_timm(spelling, "." in name if pretrained is None else pretrained, size)
        if importlib.util.find_spec("transformers") is None:
            lacking = "transformers" if has_timm else "timm transformers"
            known = f"timm has no model {name!r}, and " * has_timm
            raise _refuse(
                f"{known}loading a model by name needs a library that is not installed: pip install {lacking}"
            )
    return _from_transformers(name.rstrip("/"), pretrained is not False, dtype, size)


def randomize_zero_parameters(model: nn.Module) -> None:
    """Initialisers zero the last weight of a residual branch, which would hide the branch's norms from a comparison."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not (parameter.abs() > _NEGLIGIBLE_WEIGHT).any():
            nn.init.normal_(parameter, std=0.1 if parameter.dim() < 2 else 0.02)


def _from_timm(name: str, pretrained: bool, size: Size) -> Loaded:
    timm = _library("timm", name)
    model = timm.create_model(name, pretrained=pretrained)
    channels, *image = timm.data.resolve_model_data_config(model)["input_size"]
    if size.image and hasattr(model, "set_input_size"):  # a transformer's position embedding is for one size
        model.set_input_size(img_size=size.image)
    return Loaded(model, "timm", pretrained, (torch.randn(size.batch, channels, *(size.image or image)),), {})


def _from_transformers(name: str, pretrained: bool, dtype: torch.dtype, size: Size) -> Loaded:
    transformers = _library("transformers", f"the Hugging Face model {name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if pretrained:
        model = kind.from_pretrained(name, config=config, dtype=dtype)
    else:
        model = kind.from_config(config) if kind is transformers.AutoModel else kind(config)
    return Loaded(model, "transformers", pretrained, (), _inputs(model, size))


def _inputs(model: Any, size: Size) -> dict[str, Tensor]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if hasattr(config, "vision_config") and hasattr(config, "text_config") and not model.can_generate():
        names = ["input_ids", "pixel_values"]  # it compares texts with images, as CLIP does
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    return {name: _input(name, config, size) for name in names}


def _input(name: str, config: Any, size: Size) -> Tensor:
    if name in ("input_ids", "decoder_input_ids"):
        text = config.get_text_config(decoder=True) if name == "decoder_input_ids" else config.get_text_config()
        if size.tokens > (longest := getattr(text, "max_position_embeddings", None) or size.tokens):
            raise typer.BadParameter(f"the model takes at most {longest} tokens", param_hint="--tokens")
        # Special tokens lie at either end of a vocabulary. A classifier looks for the one that ends the text.
        tokens = torch.randint(text.vocab_size // 4, text.vocab_size // 2, (size.batch, size.tokens))
        if isinstance(end := getattr(text, "eos_token_id", None), int) and 0 <= end < text.vocab_size:
            tokens[:, -1] = end
        return tokens
    if name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        image = size.image or getattr(vision, "image_size", None) or 224
        height, width = (image, image) if isinstance(image, int) else image
        return torch.randn(size.batch, getattr(vision, "num_channels", 3), height, width)
    if name == "input_values":
        return torch.randn(size.batch, _AUDIO_SAMPLES)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return torch.randn(size.batch, config.num_mel_bins, 2 * config.max_source_positions)
    raise _refuse(f"this command cannot make up the model's {name}; in Python, call normops.profile(model, {name}=...)")
