"""`normops profile`: what a timm or Hugging Face model gains from `fuse`."""

import contextlib
import json as json_format
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from ..profiling import measure
from . import hub, machine, output, parsing


@contextlib.contextmanager
def _failing_plainly(doing: str) -> Iterator[None]:
    """Other libraries' code runs here, and may raise anything: for an unknown name, say, or too small an image."""
    try:
        yield
    except typer.BadParameter:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().splitlines()[:2])
        output.complain(f"cannot {doing}: {type(error).__name__}: {cause}")
        raise typer.Exit(1) from error


def _image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if len(sizes := parsing.shape(text, "--image-size")) > 2:
        raise typer.BadParameter(f"{text!r} is not a size such as 224 or 480x640", param_hint="--image-size")
    return sizes[0], sizes[-1]


def _placed(x: Tensor, device: torch.device, dtype: torch.dtype, channels_last: bool) -> Tensor:
    x = x.to(device, dtype if x.is_floating_point() else x.dtype)
    return x.contiguous(memory_format=torch.channels_last) if channels_last and x.dim() == 4 else x


def profile(
    name: Annotated[
        str, typer.Argument(help="A timm model (resnet50), a Hugging Face one (distilbert/distilgpt2), or its folder.")
    ],
    train: Annotated[bool, typer.Option("--train/--eval", help="Time forward and backward, or inference.")] = False,
    batch: Annotated[int, typer.Option("--batch", "--batch-size", "-b", min=1, help="Samples in a step.")] = 4,
    tokens: Annotated[int, typer.Option("--tokens", "--seq-len", min=1, help="Tokens in each text.")] = 128,
    image_size: Annotated[str | None, typer.Option(help="Such as 224 or 480x640. Default: the model's own.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16, fp32 or fp64. Default: bf16 on a GPU, fp32 on a CPU.")
    ] = None,
    layout: Annotated[str, typer.Option(help="channels-first or channels-last, for images.")] = "channels-first",
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Run both sides under torch.compile.")] = False,
    pretrained: Annotated[
        bool | None,
        typer.Option(
            "--pretrained/--random-weights",
            help="Whether to download the weights. Default: yes, unless NAME has none, as resnet50 does not.",
            show_default=False,
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(callback=parsing.seconds, help="Time spent on the timed steps.")] = 5,
    json: Annotated[
        Path | None, typer.Option("--json", "--output", "-o", help="Write the results as JSON; - is standard output.")
    ] = None,
) -> None:
    """Show what a whole model gains from normops.fuse, on random input: its step time, its memory, and each norm."""
    where, size = parsing.device(device), hub.Size(batch, tokens, _image_size(image_size))
    precision = parsing.choice(dtype or ("bf16" if where.type == "cuda" else "fp32"), parsing.DTYPES, "--dtype")
    channels_last = parsing.choice(layout, parsing.LAYOUTS, "--layout")
    to_stdout = json == Path("-")
    path = None if json is None or to_stdout else output.writable(json)

    torch.manual_seed(0)
    with _failing_plainly(f"load {name}"), contextlib.redirect_stdout(sys.stderr):
        loaded = hub.load(name, pretrained, precision, size)
        if not loaded.pretrained:
            hub.randomize_zero_parameters(loaded.model)
        model = loaded.model.train(train).to(where, precision)
        if channels_last:
            model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        args = [_placed(x, where, precision, channels_last) for x in loaded.args]
        kwargs = {key: _placed(x, where, precision, channels_last) for key, x in loaded.kwargs.items()}
    if compile:
        model.compile()
    shapes = {key: list(x.shape) for key, x in [*(("input", x) for x in args), *kwargs.items()]}
    inputs = ", ".join(f"{key} {'x'.join(map(str, shape))}" for key, shape in shapes.items())
    with _failing_plainly(f"run {name} on {inputs}"), output.progress_bar() as show, torch.set_grad_enabled(train):
        result = measure(model, args, kwargs, seconds, show)

    setting: dict[str, Any] = {
        "name": name,
        "library": loaded.library,
        "weights": "pretrained" if loaded.pretrained else "random",
        "dtype": str(precision).removeprefix("torch."),
        "layout": "channels-last" if channels_last else "channels-first",
        "inputs": shapes,
    }
    text = json_format.dumps({"environment": machine.environment(where), **setting, **result.to_dict()}, indent=1)
    saved = path is None or output.save(path, lambda file: file.write_text(text + "\n", encoding="utf-8"))
    heading = f"{name} from {loaded.library}, with {setting['weights']} {setting['dtype']} weights; {inputs}"
    typer.echo(f"{heading}\n{machine.device_name(where)}\n\n{result}", err=to_stdout)
    if to_stdout:
        typer.echo(text)
    if not saved:
        raise typer.Exit(1)
