"""Random shapes, strides, alignments, dtypes, options and value ranges, against the float64 formula.

NORMOPS_EXAMPLES sets the number of cases.
"""

import contextlib
import math

import torch
from drawing import NARROW, Draws, sizes
from hypothesis import given
from hypothesis import strategies as st
from oracle import ACTIVATIONS, check_channels, check_rows

from normops import Quantization


@given(data=st.data())
def test_rows(kernels, data):
    d = Draws(data, kernels.device)
    width = d.draw(st.lists(sizes(40), min_size=1, max_size=2))
    if d.maybe(12):
        width = [d.draw(st.integers(500, 20000))]
    most = 3 if math.prod(width) > 400 else 24
    before, after = (d.draw(st.lists(st.integers(1, most), max_size=2)) for _ in range(2))
    after = after if d.maybe(4) else []
    shape, center = [*before[: 3 - len(after)], *width, *after], d.maybe()
    first, last = len(shape) - len(width) - len(after), len(shape) > 3 and d.maybe(3)
    t, options = {"input": d.tensor(shape, d.dtype, True, last)}, {"dim": first} if after else {}
    for name in ["weight", "bias"][: 1 + center]:
        if not d.maybe(4):
            t[name] = d.tensor(width, d.any_dtype())
    if d.maybe(3):
        t["residual"] = d.tensor(shape, d.any_dtype(), True, last)
        options |= {"residual_scale": d.pick(1.0, 0.3)} | ({"residual_dtype": d.any_dtype()} if d.maybe(3) else {})
        options |= {"dropout_p": 0.25} if d.maybe(4) else {}
    own = [size if first <= i < first + len(width) or d.maybe() else 1 for i, size in enumerate(shape)]
    for name in "scale", "shift", "gate", "input_scale":
        if d.maybe(5):
            t[name] = d.tensor(d.pick(shape, own, own, shape[first:]), d.any_dtype())
    options |= {"gate_activation": "sigmoid"} if "gate" in t and d.maybe() else {}
    options |= {"weight_offset": 1.0} if "weight" in t and d.maybe(4) else {}
    options |= {"round_to": d.pick(*NARROW[1:])} if d.maybe(5) else {}
    if d.maybe(4):
        static = d.laid_out(torch.tensor([d.pick(0.01, 1.0)]))
        scaling = d.pick({}, {"block": d.pick(16, 16, 128, 5)}, {"scale": static})
        options["quantize"] = Quantization(d.pick(torch.float8_e4m3fn, torch.float8_e5m2, torch.int8), **scaling)
    elif d.maybe(4):
        options["out_dtype"] = d.any_dtype()
    with d.fields.guarding() if d.maybe() else contextlib.nullcontext():
        check_rows(center, t, width, eps=d.pick(1e-5, 1e-2), use=d.pick("yh", "y", "h"), lay_out=d.laid_out, **options)
    d.fields.check()


@given(data=st.data())
def test_channels(kernels, data):
    d = Draws(data, kernels.device)
    plane = d.draw(st.lists(sizes(24), max_size=2) | st.lists(st.integers(1, 5), min_size=3, max_size=3))
    channels = d.draw(sizes(40 if math.prod(plane) < 100 else 8))
    shape = [d.draw(st.integers(2, 40) if plane else st.integers(2, 40) | st.integers(2, 2500)), channels, *plane]
    last = d.maybe()
    t = {"input": d.tensor(shape, d.dtype, True, last)}
    if d.maybe(3):
        t["residual"] = d.tensor(shape, d.any_dtype(), False, last)
    for name in "weight", "bias":
        if not d.maybe(4):
            t[name] = d.tensor([channels], d.any_dtype())
    training = not d.maybe(3)
    if not training or d.maybe():
        t |= {name: d.tensor([channels], d.any_dtype(), grad=False) for name in ("running_mean", "running_var")}
        t["running_var"].abs_().add_(0.1)
    options = {"activation": d.pick(None, *ACTIVATIONS), "momentum": d.pick(0.1, 1.0), "eps": d.pick(1e-5, 1e-2)}
    with d.fields.guarding() if d.maybe() else contextlib.nullcontext():
        check_channels(t, training=training, lay_out=lambda grad: d.laid_out(grad, last), **options)
    d.fields.check()
