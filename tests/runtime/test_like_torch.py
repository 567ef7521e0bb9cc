"""The drop-ins behave as torch.nn does, down to its errors. The installed torch is the standard."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
import virtual_gpu
from oracle import FLOATS, randn
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import normops

MODULES = {
    "LayerNorm": (4, 5, 6),
    "RMSNorm": (4, 5, 6),
    "BatchNorm1d": (4, 6, 5),
    "BatchNorm2d": (4, 6, 3, 5),
    "BatchNorm3d": (4, 6, 2, 3, 5),
    "SyncBatchNorm": (4, 6, 5),
}
modules = pytest.mark.parametrize("name", MODULES)


def twins(name, device="cpu", **options):
    stock, ours = (getattr(library, name)(6, device=device, **options) for library in (nn, normops))
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def assert_same_step(stock, ours, x):
    results = []
    for module in stock, ours:
        y = module(x)
        grads = torch.autograd.grad(y, [x, *module.parameters()], x.detach().cos())
        results.append((y, grads, module.state_dict()))
    assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "batch_norm", *MODULES])
def test_signatures(name):
    theirs, ours = (inspect.signature(getattr(library, name)) for library in (nn if name in MODULES else F, normops))
    positional = [
        [(p.name, p.default) for p in s.parameters.values() if p.kind != p.KEYWORD_ONLY] for s in (theirs, ours)
    ]
    assert positional[0] == positional[1]
    assert theirs.parameters.keys() <= ours.parameters.keys()


@modules
def test_a_module_follows_its_twin(backend, name):
    stock, ours = twins(name, backend.device)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert len({next(iter(inspect.signature(module.forward).parameters)) for module in (stock, ours)}) == 1
    for training in True, True, False, True:
        assert_same_step(stock.train(training), ours.train(training), randn(*MODULES[name], device=backend.device))


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"momentum": 0.0}, {"affine": False}, {"track_running_stats": False}, {"bias": False}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(4, 6, 5), (2100, 6)], ids=str)
def test_batch_norm_options(backend, options, shape):
    if not options.keys() <= inspect.signature(nn.BatchNorm1d).parameters.keys():
        pytest.skip(f"this torch's BatchNorm1d does not take {options}")
    stock, ours = twins("BatchNorm1d", backend.device, **options)
    for step, training in enumerate([True, True, True, False]):
        x = randn(*shape, device=backend.device, mean=step)
        if shape[0] < 100:
            assert_same_step(stock.train(training), ours.train(training), x)
        else:
            assert_close((ours.train(training)(x), ours.state_dict()), (stock.train(training)(x), stock.state_dict()))


def test_switching_tracking_off_freezes_the_buffers(backend):
    stock, ours = twins("BatchNorm1d", backend.device)
    assert_same_step(stock, ours, randn(4, 6, device=backend.device))
    stock.track_running_stats = ours.track_running_stats = False
    for training in True, False:
        assert_same_step(stock.train(training), ours.train(training), randn(4, 6, device=backend.device))
    assert ours.num_batches_tracked == 1


def test_a_state_dict_with_no_batch_count_loads():
    state = {name: value + 1 for name, value in nn.BatchNorm2d(3).state_dict().items() if "batches" not in name}
    ours = normops.BatchNorm2d(3)
    ours.load_state_dict(state)
    assert (ours.num_batches_tracked, ours.running_var[0]) == (0, 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_default_eps_of_rms_norm(backend, dtype):
    x = torch.full((2, 8), 1e-8 if dtype == torch.float64 else 3e-4, dtype=dtype, device=backend.device)
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    assert_close(normops.rms_norm(x, [8]), F.rms_norm(x.double(), [8], eps=eps).to(dtype))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm1d"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_dtypes_under_autocast(backend, name):
    x, results = randn(6, 6, dtype=torch.bfloat16, device=backend.device), []
    for module in twins(name, backend.device):
        with torch.autocast(backend.device, torch.bfloat16):
            y = module(x)
        results.append([t.dtype for t in (y, *torch.autograd.grad(y.sum(), [x, module.weight]))])
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_cuda_autocast_gives_torchs_dtype(name):
    with FakeTensorMode():
        x, weight = torch.empty(4, 8, dtype=torch.float16, device="cuda"), torch.empty(8, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert getattr(normops, name)(x, [8], weight).dtype == getattr(F, name)(x, [8], weight).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)


@modules
def test_an_in_place_op_on_the_output(backend, name):
    stock, ours = (nn.Sequential(module, nn.ReLU(inplace=True)) for module in twins(name, backend.device))
    assert_same_step(stock, ours, randn(*MODULES[name], device=backend.device))


def test_an_in_place_op_on_a_fused_output(backend):
    x, residual = randn(8, 8, device=backend.device), randn(8, 8, device=backend.device)
    for function in (
        lambda: normops.batch_norm(x, None, None, training=True, residual=residual, activation="silu"),
        lambda: normops.add_rms_norm(x, residual, [8])[0],
    ):
        assert_close(*(torch.autograd.grad(y.sin().sum(), [x, residual]) for y in (function().mul_(2), 2 * function())))


def test_a_changed_input_is_noticed(backend):
    x = randn(8, 8, device=backend.device) * 1
    y = normops.rms_norm(x, [8])
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def ones(*shape, **options):
    return torch.ones(shape, **options)


BAD_CALLS = {
    "wrong width": (lambda f: f.layer_norm(ones(2, 3), [4]), r"normalized_shape=\[4\].*\[2, 3\]"),
    "too few dimensions": (lambda f: f.layer_norm(ones(3), [2, 3]), r"normalized_shape=\[2, 3\]"),
    "rms with too few": (lambda f: f.rms_norm(ones(3), [2, 3]), r"normalized_shape=\[2, 3\]"),
    "no dimensions": (lambda f: f.rms_norm(ones(3), []), "at least 1-dimensional"),
    "weight": (lambda f: f.rms_norm(ones(2, 3), [3], ones(4)), r"weight of shape \[4\]"),
    "bias": (lambda f: f.layer_norm(ones(2, 3), [3], None, ones(1, 3)), r"bias of shape \[1, 3\]"),
    "float64 weight": (lambda f: f.layer_norm(ones(2, 3), [3], ones(3).double()), "weight is torch.float64"),
    "integers": (lambda f: f.layer_norm(ones(2, 3).long(), [3]), "input must be.*int64"),
    "rms of integers": (lambda f: f.rms_norm(ones(2, 3).int(), [3]), "input must be.*int32"),
    "batch of integers": (lambda f: f.batch_norm(ones(2, 3).long(), None, None, training=True), "input must be"),
    "not a tensor": (lambda f: f.layer_norm([1.0], [1]), "input must be a Tensor, not list"),
    "one value": (lambda f: f.batch_norm(ones(1, 3), None, None, training=True), r"more than 1 value.*\[1, 3\]"),
    "channels": (lambda f: f.batch_norm(ones(2, 3), ones(4), ones(4)), "running_mean should contain 3 elements not 4"),
    "no statistics": (lambda f: f.batch_norm(ones(2, 3), None, None), "running_mean must be defined"),
    "one statistic": (lambda f: f.batch_norm(ones(2, 3), ones(3), None, training=True), "both be None"),
    "zero eps": (lambda f: f.batch_norm(ones(2, 3), None, None, training=True, eps=0.0), "eps must be positive"),
    "learnt statistics": (lambda f: f.batch_norm(ones(2, 3), ones(3, requires_grad=True), ones(3)), "running_mean"),
}


@pytest.mark.no_kernel
@pytest.mark.parametrize("case", BAD_CALLS)
def test_errors_have_torchs_types(backend, case):
    call, message = BAD_CALLS[case]
    with torch.device(backend.device):
        with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
            call(F)
        with pytest.raises(theirs.type, match=message):
            call(normops)


def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="weight is on meta and input is on cpu"):
        normops.layer_norm(ones(2, 3), [3], ones(3, device="meta"))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"input": ones(2, 3, 4)}, ValueError),
        ({"input": ones(1, 3, 1, 1)}, ValueError),
        ({"input": ones(2, 4, 2, 2)}, RuntimeError),
        ({"input": ones(2, 3, 2, 2), "activation": "tanh"}, ValueError),
        ({"input": ones(2, 3, 2, 2), "residual": ones(2, 3)}, RuntimeError),
    ],
    ids=["rank", "one value", "channels", "activation", "residual"],
)
def test_a_refused_call_changes_nothing(backend, arguments, error):
    norm = normops.BatchNorm2d(3, device=backend.device)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(error):
        norm(**{k: v.to(backend.device) if torch.is_tensor(v) else v for k, v in arguments.items()})
    assert_close(norm.state_dict(), before)


@pytest.mark.no_kernel
@modules
def test_empty_input(backend, name):
    stock, ours = twins(name, backend.device)
    x = randn(0, *MODULES[name][1:], device=backend.device)
    ours(x).sum().backward()
    assert x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in ours.parameters())
    stock(x)
    assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.no_kernel
@modules
def test_meta_tensors(backend, name):
    x = torch.empty(MODULES[name], device="meta", requires_grad=True)
    getattr(normops, name)(6, device="meta")(x).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(backend, layout):
    parts = [randn(length, 6, device=backend.device) for length in (3, 5)]
    stock, ours = twins("LayerNorm", backend.device)
    x = torch.nested.as_nested_tensor(parts, layout=layout)
    y = ours(x) + x
    expected = [stock(part) + part for part in parts]
    assert_close(list(y.unbind()), expected)
    assert_close(*(torch.autograd.grad(sum(p.sin().sum() for p in result), parts) for result in (y.unbind(), expected)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_hands_nested_tensors_to_its_norms():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    normops.patch(ours := copy.deepcopy(stock))
    seen = []
    ours.layers[0].norm1.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].is_nested))
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        assert_close(ours(x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))
    assert seen == [True]


@modules
def test_pickle_and_deepcopy(name):
    ours, x = twins(name)[1], torch.randn(MODULES[name])
    for twin in pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours):
        assert type(twin) is type(ours)
        assert torch.equal(twin(x), ours(x))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "AddLayerNorm", "AddRMSNorm"])
def test_a_weight_offset_starts_as_the_identity(name):
    plain, offset, x = getattr(normops, name)(6), getattr(normops, name)(6, weight_offset=1), torch.randn(3, 6)
    assert not offset.weight.any()
    assert "weight_offset=1.0" in repr(offset)
    assert_close(offset(x), plain(x))
    with pytest.raises(ValueError, match="there is no weight"):
        getattr(normops, name)(6, elementwise_affine=False, weight_offset=1)


@pytest.mark.parametrize("name", ["AddLayerNorm", "AddRMSNorm"])
def test_an_add_module_drops_out_in_training_only(name):
    norm, x = getattr(normops, name)(64, dropout_p=0.5, residual_scale=2), torch.ones(4, 64)
    assert norm(x, x)[1].unique().tolist() == [2, 4]
    assert norm.eval()(x, x)[1].unique().tolist() == [3]


def test_arguments_as_people_pass_them():
    import numpy

    x = torch.randn(3, 6)
    expected = F.layer_norm(x, [6], eps=0.25)
    for shape, eps in (6, 0.25), ((numpy.int64(6),), numpy.float32(0.25)), (x.shape[1:], torch.tensor(0.25)):
        assert_close(normops.layer_norm(x, shape, eps=eps), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
@pytest.mark.parametrize("sliced", [False, True])
def test_a_permuted_image_gives_torchs_memory_format(order, sliced):
    x = torch.randn(4, 4, 4, 4).permute(order)[:, :: 1 + sliced]
    expected = F.batch_norm(x, None, None, training=True).stride()
    assert normops.batch_norm(x, None, None, training=True).stride() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("order", [(1, 0), (0, 2, 1), (2, 0, 1), (1, 0, 2), (0, 1, 3, 2), (0, 2, 3, 1)], ids=str)
@pytest.mark.parametrize(("dtype", "affine"), [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)])
def test_batch_norm_gives_torchs_strides_on_cuda(order, dtype, affine, planned):
    shape = (4, 8, 3, 5)[: len(order)]
    x = torch.empty_permuted(shape, order, device="cuda", dtype=dtype).copy_(torch.randn(shape))
    vectors = [torch.ones(8, device="cuda") if affine else None] * 2
    for cudnn_enabled in True, False:
        with torch.backends.cudnn.flags(enabled=cudnn_enabled):
            actual, expected = (f(x, None, None, *vectors, True) for f in (normops.batch_norm, F.batch_norm))
        uses_cudnn = cudnn_enabled and affine and dtype == torch.float32 and x.dim() > 2
        if virtual_gpu.IS_ACTIVE and not uses_cudnn:  # it runs torch's CPU operator, whose strides are cuDNN's
            expected = torch.empty_like(x).copy_(expected)
        assert actual.stride() == expected.stride()
        assert_close(actual, expected)
    assert planned
