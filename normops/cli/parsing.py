"""Options as people type them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import typer

from ..benchmark.cases import OPS
from ..benchmark.peers import CONTESTANTS

T = TypeVar("T")
_TIMES = r"[x\N{MULTIPLICATION SIGN}*]"


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _spellings(meanings: Mapping[Any, str]) -> dict[str, Any]:
    return {word: meaning for meaning, words in meanings.items() for word in words.split()}


OP_NAMES = {name: name for name in OPS} | _spellings(
    {
        "layer_norm": "ln layer",
        "rms_norm": "rms",
        "batch_norm": "bn batch batchnorm1d batchnorm2d batchnorm3d",
        "add_layer_norm": "add_ln",
        "add_rms_norm": "add_rms",
        "llama_rms_norm": "llama",
        "gated_rms_norm": "gated gated_rms",
        "adaptive_layer_norm": "adaptive adaln",
        "channels_first_layer_norm": "layernorm2d ln2d",
        "batch_norm_relu": "bn_relu",
        "batch_norm_add_relu": "bn_add_relu",
    }
)
DTYPES = _spellings(
    {
        torch.bfloat16: "bfloat16 bf16 torch.bfloat16",
        torch.float16: "float16 fp16 f16 half torch.float16 torch.half",
        torch.float32: "float32 fp32 f32 float single torch.float32 torch.float",
        torch.float64: "float64 fp64 f64 double torch.float64 torch.double",
    }
)
LAYOUTS = _spellings({False: "channels-first first nchw contiguous", True: "channels-last last nhwc"})
PASSES = _spellings(
    {"forward": "forward fwd", "train": "train training fwd+bwd forward+backward", "eval": "eval inference infer"}
)
PEERS = {name: name for name in CONTESTANTS} | _spellings(
    {"torch": "pytorch eager", "torch.compile": "compile inductor", "liger": "liger-kernel"}
)


def choices(texts: Iterable[str] | None, known: Mapping[str, T], option: str) -> list[T]:
    """Names separated by commas or spaces, in any case and with any punctuation. "all" and "both" are every one."""
    meanings = {_plain(name): meaning for name, meaning in known.items()}
    found: list[T] = []
    for text in texts or []:
        for word in [text] if _plain(text) in meanings else re.findall(r"[^,;\s]+", text) or [text]:
            if _plain(word) in ("all", "both"):
                found += meanings.values()
            elif _plain(word) in meanings:
                found.append(meanings[_plain(word)])
            else:
                first = {meaning: name for name, meaning in reversed(list(known.items()))}
                names = ", ".join(name for name in known if name in first.values())
                raise typer.BadParameter(f"{word!r} is not one of {names}", param_hint=option)
    return list(dict.fromkeys(found))


def choice(text: str, known: Mapping[str, T], option: str) -> T:
    if len(found := choices([text], known, option)) > 1:
        raise typer.BadParameter(f"{text!r} names more than one", param_hint=option)
    return found[0]


def shapes(texts: Iterable[str] | None) -> list[tuple[int, ...]]:
    """Each text is one shape, or a list such as 1x576,512x576 or (1, 576), (512, 576)."""
    found: list[tuple[int, ...]] = []
    for text in texts or []:
        listed = re.findall(r"[^,;\s]+", re.sub(rf"\s*({_TIMES})\s*", r"\1", text.lower()).strip("[]"))
        if listed and all(re.search(_TIMES, each) for each in listed):
            found += map(shape, listed)
        else:
            found += map(shape, re.split(r";|(?<=[)\]])[,\s]+(?=\S)", text))
    return list(dict.fromkeys(found))


def shape(text: str, option: str = "--shape") -> tuple[int, ...]:
    """4096x768, 4096,768, 4096 X 768, (4096, 768) or torch.Size([4096, 768])."""
    inner = text.strip().lower().removeprefix("torch.size").strip("()[] ,")
    sizes = re.split(rf"\s*(?:{_TIMES}|,)\s*|\s+", inner)
    if "," in inner and re.search(_TIMES, inner):
        message = f"{text!r} mixes separators: leave out thousands commas, and write several shapes as in 1x576,512x576"
        raise typer.BadParameter(message, param_hint=option)
    if not all(re.fullmatch(r"[1-9][0-9_]*", size) for size in sizes):
        raise typer.BadParameter(f"{text!r} is not positive sizes such as 4096x768 or 32,64,56,56", param_hint=option)
    digits = [size.replace("_", "") for size in sizes]
    if math.prod(map(float, digits)) >= 2**63:
        raise typer.BadParameter(f"{text[:40]!r} has more elements than a tensor can", param_hint=option)
    return tuple(map(int, digits))


def seconds(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value} is not a time of zero or more seconds", param_hint="--seconds")
    return value


def device(text: str | None) -> torch.device:
    name = (text or ("cuda" if torch.cuda.is_available() else "cpu")).strip().lower().replace("gpu", "cuda")
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::?(\d+))?", name)):
        raise typer.BadParameter(f"{text!r} is not cpu, cuda or cuda:N", param_hint="--device")
    if (index := int(match[1] or 0)) >= torch.cuda.device_count():
        raise typer.BadParameter(
            f"there is no {name}: torch sees {torch.cuda.device_count()} GPUs", param_hint="--device"
        )
    return torch.device("cuda", index)
