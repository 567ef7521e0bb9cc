"""`recompute` frees the norms' outputs, and changes no bit of any result."""

import contextlib
import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import normops
from normops.backends import choice, native
from normops.runtime import copy_on_write, recomputing, replay

IN_PLACE = "modified by an inplace operation"
same_bits = functools.partial(assert_close, atol=0, rtol=0)


@pytest.fixture(autouse=True)
def no_collector():
    """Memory must be freed as the last reference goes, so a cycle fails these tests."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def remade(monkeypatch):
    """A weak reference to the memory of each output that is made again."""
    made, repeat = [], recomputing._repeat

    def spy(*arguments, **tensors):
        made.append(memory_of(output := repeat(*arguments, **tensors)))
        return output

    monkeypatch.setattr(recomputing, "_repeat", spy)
    return made


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def times_weight(y):
    """A layer that saves its input, and whose weight's gradient has every bit of it."""
    weight = torch.ones_like(y, requires_grad=True)
    return (y * weight).sum(), weight


def leaves(loss):
    """The tensors that the loss has gradients for, in an order that depends only on its graph."""
    found, pending = {}, [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = getattr(node, "variable", None)
            pending += [source for source, _ in node.next_functions]
    return [leaf for leaf in found.values() if leaf is not None]


def frees_output(norm, layer=lambda y: times_weight(y)[0], block=normops.recompute):
    """Whether the output of `norm()` is freed after `layer` has saved it. The gradients must be the usual ones."""
    gradients, freed = [], []
    for context in contextlib.nullcontext, block, block:  # the fast path knows the call by the end
        torch.manual_seed(1)
        with context():
            y = norm()
            memory, loss = memory_of(y), layer(y)
            del y
        if choice.requested.name == "triton":
            gc.collect(0)  # its interpreter leaves cycles
        freed.append(memory() is None)
        gradients.append(torch.autograd.grad(loss.float().sin().sum(), leaves(loss)))
    same_bits(gradients[1:], [gradients[0]] * 2)
    assert freed[1] == freed[2]
    return freed[1]


def create_activation(*shape, **options):
    """On CUDA, the output of a norm whose input is a leaf is kept."""
    return randn(*shape, **options).clone()


def layer_norm():
    return normops.layer_norm(randn(3, 8, 16) * 2, 16, randn(16), randn(16))


BF16, F32 = torch.bfloat16, torch.float32
ROWS = {
    "layer": lambda r: normops.layer_norm(r(12, 40), 40, r(40), r(40)),
    "zero_weight": lambda r: normops.layer_norm(r(12, 40), 40, r(40) * 0, r(40)),
    "rms": lambda r: normops.rms_norm(r(12, 33, dtype=BF16), 33, r(33), round_to=BF16, weight_offset=1.0),
    "strided": lambda r: normops.rms_norm(r(12, 3, 41)[:, 1, 1:], 40, eps=0.25),
    "channels_first": lambda r: normops.layer_norm(r(2, 6, 3, 4), 6, r(6), dim=1),
    "add": lambda r: normops.add_layer_norm(r(12, 40), r(12, 40), 40, r(40), residual_scale=0.3)[0],
    "add_wider_residual": lambda r: normops.add_rms_norm(r(12, 40, dtype=BF16), r(12, 40), 40, r(40))[0],
    "add_wider_input": lambda r: normops.add_rms_norm(r(12, 40), r(12, 40, dtype=BF16), 40, r(40))[0],
    "add_channels_first": lambda r: normops.add_layer_norm(r(2, 6, 3, 4), r(2, 6, 3, 4), 6, dim=1)[0],
    "dropout": lambda r: normops.add_layer_norm(r(12, 33), r(12, 33), 33, r(33), dropout_p=0.4)[0],
    "dropout_alone": lambda r: normops.add_rms_norm(r(12, 40), None, 40, dropout_p=0.4)[0],
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_norm(kernels, name):
    assert frees_output(lambda: ROWS[name](functools.partial(create_activation, device=kernels.device)))


@pytest.mark.parametrize(
    ("feature", "norm"),
    [
        ("gate", lambda r: normops.layer_norm(r(2, 9, 16), 16, scale=r(2, 1, 16), gate=r(2, 9, 16))),
        ("input_scale", lambda r: normops.add_rms_norm(r(2, 9, 16), r(2, 9, 16), 16, input_scale=r(2, 1, 16))[0]),
        ("input_scale", lambda r: normops.add_rms_norm(r(2, 9, 16), None, 16, input_scale=r(16))[0]),
        ("groups", lambda r: normops.group_norm(r(2, 6, 4, 4), 2, r(6), r(6), scale=r(2, 6, 1, 1), activation="silu")),
        ("groups", lambda r: normops.instance_norm(r(2, 6, 9), r(6, grad=False), r(6, grad=False).exp(), r(6))),
    ],
    ids=["modulated", "gated_residual", "layer_scale", "group_norm", "instance_norm"],
)
def test_what_not_every_back_end_fuses(kernels, feature, norm):
    freed = frees_output(lambda: norm(functools.partial(create_activation, device=kernels.device)))
    assert freed or not choice.supports(kernels.name, feature)


@pytest.mark.parametrize(
    ("shape", "dtype", "training", "activation", "adds", "channels_last"),
    [
        ((3, 8, 3, 4), F32, True, "relu", False, False),
        ((3, 8, 3, 4), F32, True, "silu", True, True),
        ((3, 8, 3, 4), F32, False, "gelu", False, True),
        ((9, 3, 7, 7), BF16, True, "hardswish", False, False),
        ((5, 3, 40, 41), F32, True, None, False, False),  # too large for one launch on a GPU
        ((3, 5, 3, 4), torch.float64, True, "leaky_relu", False, True),
    ],
    ids=str,
)
def test_a_batch_norm(kernels, shape, dtype, training, activation, adds, channels_last):
    r = functools.partial(create_activation, device=kernels.device, dtype=dtype)
    memory_format, channels = torch.channels_last if channels_last else torch.contiguous_format, shape[1]

    def norm():
        x, residual = ((r(*shape) + 3).contiguous(memory_format=memory_format) for _ in range(2))
        running = r(channels, grad=False), r(channels, grad=False).exp()
        options = {"residual": residual if adds else None, "activation": activation}
        return normops.batch_norm(x, *running, r(channels), r(channels), training, **options)

    assert frees_output(norm)


def test_a_known_call_is_not_dispatched_again_and_keeps_its_own_eps(planned, monkeypatch):
    assert frees_output(lambda: normops.rms_norm(randn(12, 24), 24, eps=0.5))
    monkeypatch.setattr(normops.functional.rows, "run_rows", None)
    assert frees_output(lambda: normops.rms_norm(randn(12, 24), 24, eps=0.25))


def test_with_no_fast_path(monkeypatch):
    monkeypatch.setattr(native, "extension", lambda: None)
    assert frees_output(lambda: normops.add_rms_norm(randn(12, 24), randn(12, 24), 24, randn(24), dropout_p=0.3)[0])


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_move_once_and_no_random_number_is_drawn(remade, momentum):
    model = nn.Sequential(normops.BatchNorm1d(4, momentum=momentum), nn.Linear(4, 4))
    twin, x = copy.deepcopy(model), randn(20, 4)
    with normops.recompute():
        loss = model(x).sum() + times_weight(normops.add_rms_norm(x, x, 4, dropout_p=0.5)[0])[0]
    generator = torch.get_rng_state()
    loss.backward()
    twin(x)
    same_bits([model.state_dict(), torch.get_rng_state()], [twin.state_dict(), generator])
    assert len(remade) == 2


def test_evaluation_uses_the_statistics_of_its_forward():
    def norm():
        module, x = normops.BatchNorm1d(4), randn(20, 4)
        y = module.eval()(x)
        module.train()(x * 10 + 5)
        return y

    assert frees_output(norm)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.view(24, 16),
        lambda y: y.permute(2, 0, 1)[3:, 1],
        lambda y: y.chunk(2, -1)[1],
        lambda y: y[:, :1].expand(3, 5, 16),
    ],
    ids=["view", "permuted_slice", "chunk", "expanded"],
)
def test_a_view_of_the_output(view):
    assert frees_output(layer_norm, lambda y: times_weight(view(y))[0])


def test_the_sum_is_not_taken_for_the_output():
    assert not frees_output(lambda: normops.add_rms_norm(randn(12, 8), randn(12, 8), 8)[1])
    frees_output(lambda: normops.add_rms_norm(randn(12, 8), randn(12, 8), 8)[1].bfloat16())


class WritesUnseen(torch.autograd.Function):
    """As a Triton kernel that works in place does, it leaves the version as it was."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


CHANGES = {
    "whole": lambda y: y.mul_(2),
    "through_a_view": lambda y: (y[0].zero_(), y)[1],
    "without_grad": torch.no_grad()(lambda y: y.add_(1)),
    "detached": lambda y: (y.detach().add_(1), y)[1],
    "custom_kernel": WritesUnseen.apply,
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_output_that_was_changed_in_place_is_kept(change):
    assert not frees_output(layer_norm, lambda y: times_weight(CHANGES[change](y))[0])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before_a_cast", "after_a_cast", "with_no_cast"])
def test_a_changed_output_is_not_made_again(remade, change, when):
    def layer(y):
        y = CHANGES[change](y.bfloat16() if when == "after_a_cast" else y)
        return times_weight(y.bfloat16() if when == "before_a_cast" else y)[0]

    frees_output(layer_norm, layer)
    assert not remade


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_an_output_whose_data_was_swapped_is_not_made_again(remade, dtype):
    def layer(y):
        y.data = y.data.round()
        return times_weight(y.to(dtype))[0]

    frees_output(layer_norm, layer)
    assert not remade


UNSEEN_WRITES = {
    "data": lambda x: x.data.sign_(),
    "data_of_a_view": lambda x: x[1:].data.zero_(),
    "numpy": lambda x: x.detach().cpu().view(torch.int16).numpy().fill(0),
    "storage": lambda x: x.untyped_storage().fill_(0),
}


def assert_same_gradients_in_block(forward, outer=contextlib.nullcontext):
    """`forward` returns a loss, and a function to call between the block and the backward."""
    gradients = []
    for context in contextlib.nullcontext, normops.recompute:
        torch.manual_seed(1)
        with outer(), context():
            loss, before_backward = forward()
        before_backward()
        del before_backward
        gradients.append(torch.autograd.grad(loss, leaves(loss)))
    same_bits(*gradients)


@pytest.mark.parametrize("outer", [contextlib.nullcontext, save_on_cpu])
@pytest.mark.parametrize("write", UNSEEN_WRITES)
@pytest.mark.parametrize("when", ["before_saving", "after_saving", "after_the_block"])
@pytest.mark.parametrize("target", ["input", "gate", "weight", "sum", "output", "second_output", "cast", "clone"])
def test_a_write_that_changes_no_version(target, when, write, outer):
    def forward():
        tensors = {"input": randn(12, 8) * 2, "gate": randn(12, 8) * 2, "weight": randn(8)}

        def write_at(moment):
            if moment == when:
                UNSEEN_WRITES[write](tensors[target])

        y, tensors["sum"] = normops.add_rms_norm(randn(12, 8), randn(12, 8), 8)
        tensors["output"] = normops.rms_norm(tensors["input"], 8, tensors["weight"], gate=tensors["gate"])
        tensors["second_output"] = normops.layer_norm(tensors["output"], 8)
        tensors["cast"], tensors["clone"] = y.bfloat16(), y.clone()
        write_at("before_saving")
        saved = [y, *(tensors[name] for name in ("output", "second_output", "cast", "clone"))]
        with torch.autocast("cpu", BF16):
            loss = (tensors["output"] @ randn(8, 4)).sum()
        loss = loss + sum(times_weight(tensor)[0] for tensor in saved)
        write_at("after_saving")
        if when != "after_the_block":
            tensors.clear()
        return loss, lambda: write_at("after_the_block")

    assert_same_gradients_in_block(forward, outer)


@pytest.mark.parametrize("view_count", [0, 1, 2])
def test_a_copy_that_was_written_to_and_is_held_only_by_its_views(remade, view_count):
    def binarize(y):
        y.data.sign_()
        for _ in range(view_count):
            y = y.view(y.shape)
        return y

    frees_output(layer_norm, lambda y: F.linear(binarize(y.clone()), randn(4, 16)))
    assert not remade


@pytest.mark.parametrize("target", ["input", "copy"])
def test_data_that_is_swapped(target):
    def forward():
        tensors = {"input": randn(12, 8) * 2}
        y = normops.layer_norm(tensors["input"], 8, randn(8))
        tensors["copy"] = y.clone()
        tensors[target].data = tensors[target].data.sign()
        return times_weight(y)[0] + times_weight(tensors["copy"])[0], lambda: None

    assert_same_gradients_in_block(forward)


@pytest.mark.parametrize("owner", ["numpy", "torch", "shared_memory"])
def test_an_input_that_a_loader_refills(owner):
    def forward():
        x = torch.from_numpy(torch.randn(12, 8).numpy()) if owner == "numpy" else torch.randn(12, 8)
        array = (x.share_memory_() if owner == "shared_memory" else x).numpy()
        return times_weight(normops.layer_norm(x, 8, randn(8)))[0], lambda: array.fill(1)

    assert_same_gradients_in_block(forward)


def test_a_lazy_clone_does_not_hide_an_earlier_write(remade):
    def layer(y):
        y.data.sign_()
        assert copy_on_write.clone_lazily(y) is not None
        return times_weight(y)[0]

    frees_output(layer_norm, layer)
    assert not remade


@pytest.mark.gpu
def test_record_stream_delays_the_reuse_of_a_copy_on_write_storage():
    x = torch.ones(8, device="cuda", requires_grad=True)
    assert copy_on_write.clone_lazily(x) is None, "a CUDA graph may hold the address of a leaf"
    y = x * 2
    assert copy_on_write.clone_lazily(y) is not None
    y.record_stream(torch.cuda.Stream())
    active_count = torch.cuda.memory_stats()["active.all.current"]
    del y
    assert torch.cuda.memory_stats()["active.all.current"] == active_count


def test_the_input_of_an_activation_that_works_in_place(remade):
    """Autograd saves a clone of the output, before it is overwritten."""
    frees_output(layer_norm, lambda y: F.silu(y, inplace=True))
    assert len(remade) == 2


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, other: normops.batch_norm(x, None, None, training=True, residual=other),
        lambda x, other: normops.batch_norm(x, None, None, training=True, residual=other, activation="relu"),
        lambda x, other: normops.batch_norm(other, torch.zeros(8), torch.ones(8), activation="relu"),
        lambda x, other: normops.add_rms_norm(x, other, 8)[0],
    ],
    ids=["residual", "masked_residual", "frozen", "terms_of_a_sum"],
)
def test_what_the_norm_did_not_save_is_freed(norm):
    with normops.recompute():
        other = randn(16, 8) * 2
        memory, (loss, weight) = memory_of(other), times_weight(y := norm(randn(16, 8), other))
        expected = y.detach().clone()
        del other, y
        assert memory() is None
    loss.backward()
    same_bits(weight.grad, expected)


def test_an_output_that_no_layer_saves_costs_nothing(monkeypatch):
    copies, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: copies.append(memory_of(made := clone(x))) or made)
    with normops.recompute():
        x = randn(16, 8) * 2
        memory, y = memory_of(x), normops.rms_norm(x, 8, randn(8))
        del x
    assert copies
    assert not any(copy() for copy in copies)
    y.sum().backward()
    assert memory() is None


def test_an_output_that_is_alive_anyway_is_not_made_again(remade):
    with normops.recompute():
        loss, weight = times_weight(y := layer_norm())
    loss.backward()
    same_bits(weight.grad, y.detach())
    assert not remade


def three_readers():
    x, weights = randn(12, 8), [randn(8, 8) for _ in range(3)]
    with normops.recompute():
        y = normops.rms_norm(x, 8)
        return x, weights, [(y @ weight).sum() for weight in weights], y.grad_fn


@pytest.mark.parametrize("retain_graph", [False, True])
def test_it_is_made_once_and_freed_after_its_last_reader(remade, retain_graph):
    _, _, losses, node = three_readers()
    alive = []
    node.register_prehook(lambda grads: alive.extend(memory() is not None for memory in remade))
    sum(losses).backward(retain_graph=retain_graph)
    assert alive == [False]


def test_a_backward_that_skips_a_reader_frees_it_and_a_later_one_makes_it_again(remade):
    x, weights, losses, _ = three_readers()
    for count, (loss, weight) in enumerate(zip(losses, weights), 1):
        (grad,) = torch.autograd.grad(loss, weight, retain_graph=True)
        same_bits(grad, torch.autograd.grad((normops.rms_norm(x, 8) @ weight).sum(), weight)[0])
        assert [memory() for memory in remade] == [None] * count


def test_a_second_backward_needs_retain_graph():
    loss = sum(three_readers()[2])
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("backward_inside", [False, True])
def test_double_backward(remade, backward_inside):
    def penalty(y):
        loss = (y.flatten(0, 1) @ randn(16, 4)).tanh().sum()
        del y
        return lambda: sum(g.square().sum() for g in torch.autograd.grad(loss, leaves(loss), create_graph=True))

    gradients = []
    for context in contextlib.nullcontext, normops.recompute:
        torch.manual_seed(1)
        with context():
            first = penalty(layer_norm())
            second = first() if backward_inside else None
        second = second if backward_inside else first()
        gradients.append(torch.autograd.grad(second, leaves(second)))
    same_bits(*gradients)
    assert remade


@pytest.mark.parametrize("changed", ["input", "weight", "output", "cast", "next_weight", "result"])
def test_a_change_before_the_backward_is_autograds_usual_error(changed):
    for context in contextlib.nullcontext, normops.recompute:
        tensors = {"input": randn(12, 8) * 2, "weight": randn(8), "next_weight": randn(8, 8)}
        with context():
            tensors["output"] = normops.rms_norm(tensors["input"], 8, tensors["weight"])
            tensors["cast"] = tensors["output"].double()
            tensors["result"] = (tensors["output"] @ tensors["next_weight"]).exp()
            loss = tensors["result"].sum() + tensors["cast"].square().sum()
        tensors[changed].detach().add_(1)
        tensors.clear()
        with pytest.raises(RuntimeError, match=IN_PLACE):
            loss.backward()


@pytest.mark.parametrize("outer", [contextlib.nullcontext, save_on_cpu])
def test_a_backward_that_stops_before_the_norm_is_right_or_raises(outer):
    x, norm_weight = randn(12, 8) * 2, randn(8)
    expected = normops.rms_norm(x, 8, norm_weight).detach()
    with outer(), normops.recompute():
        loss, weight = times_weight(normops.rms_norm(x, 8, norm_weight))
    norm_weight.detach().add_(1)
    same_bits(torch.autograd.grad(loss, weight, retain_graph=True)[0], expected)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match=IN_PLACE):
        torch.autograd.grad(loss, weight)


def test_a_long_chain_of_norms(remade):
    def norms():
        y = randn(6, 8)
        for _ in range(400):  # each is made from the one before
            y = normops.rms_norm(y, 8, randn(8))
        return y

    frees_output(norms)
    assert 2 * 350 <= len(remade) <= 2 * 400
    assert not any(memory() for memory in remade)


def test_autocast_keeps_neither_the_output_nor_its_casts(remade):
    kept = []

    @contextlib.contextmanager
    def block():
        kept.clear()
        with saved_tensors_hooks(lambda x: kept.append(x.dtype) or x.detach(), lambda x: x), normops.recompute():
            yield

    def layer(y):
        with torch.autocast("cpu", BF16):
            return F.linear(y, randn(4, 16)) + F.linear(y, randn(4, 16))

    assert frees_output(layer_norm, layer, block)
    assert kept.count(BF16) == 2  # the two weights
    assert len(remade) == 2


@contextlib.contextmanager
def both(outer, inner):
    with outer(), inner():
        yield


def test_blocks_nest(remade):
    def norm():
        with normops.recompute():
            return layer_norm()

    assert frees_output(norm, block=lambda: both(normops.recompute, normops.recompute))
    assert len(remade) == 2


def test_hooks_outside_the_block_get_everything_but_the_output():
    assert frees_output(layer_norm, block=lambda: both(save_on_cpu, normops.recompute))
    shapes = []
    with saved_tensors_hooks(lambda x: shapes.append(x.shape) or x.detach(), lambda x: x), normops.recompute():
        normops.rms_norm(randn(12, 8), 8) @ randn(8, 4)
    assert sorted(shapes) == [(8, 4), (12,), (12, 8)]


def test_hooks_inside_the_block_get_everything():
    assert not frees_output(layer_norm, block=lambda: both(normops.recompute, save_on_cpu))


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("block_is", ["outside", "inside", "on_both_sides"])
def test_activation_checkpointing(remade, kind, block_is):
    first, norm, linear = normops.LayerNorm(8), normops.AddRMSNorm(8, dropout_p=0.3), nn.Linear(8, 8)
    parameters, gradients = [*first.parameters(), *norm.parameters(), *linear.parameters()], []

    def segment(x, context):
        with context():
            hidden = linear(x)
            memories.append(memory_of(hidden))
            return linear(norm(hidden, x)[0]).sin()

    for block in contextlib.nullcontext, normops.recompute:
        torch.manual_seed(1)
        x, memories = randn(12, 8), []
        outer, inner = (contextlib.nullcontext if block_is == other else block for other in ("inside", "outside"))
        with outer():
            loss = checkpoint(segment, first(x), inner, **CHECKPOINTS[kind]).sum()
        assert memories[0]() is None or kind == "selective"
        loss.backward()
        assert len(memories) == 2
        gradients.append([x.grad, *(parameter.grad for parameter in parameters)])
        for parameter in parameters:
            parameter.grad = None
    same_bits(*gradients)
    assert len(remade) == (block_is != "inside") + (block_is != "outside" and kind == "reentrant")
    assert not any(memory() for memory in remade + memories)


def test_each_thread_has_its_own_block():
    together, freed = threading.Barrier(3), {}

    def work(name, context):
        x = torch.arange(96.0).view(12, 8).add(len(name)).requires_grad_()
        with context():
            together.wait()
            loss, weight = times_weight(y := normops.rms_norm(x, 8))
            memory, expected = memory_of(y), y.detach().clone()
            del y
            together.wait()
        was_freed = memory() is None
        loss.backward()
        freed[name] = was_freed, torch.equal(weight.grad, expected)

    contexts = {"a": normops.recompute, "bb": normops.recompute, "outside": contextlib.nullcontext}
    threads = [threading.Thread(target=work, args=item) for item in contexts.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert freed == {"a": (True, True), "bb": (True, True), "outside": (False, True)}


def test_afterwards_the_public_functions_call_straight_into_the_fast_path():
    with pytest.raises(ZeroDivisionError), normops.recompute():
        layer_norm().sum().item() / 0
    assert replay.replay is native.extension().replay
    assert not frees_output(layer_norm, block=contextlib.nullcontext)


@pytest.mark.parametrize("outer", [contextlib.nullcontext, lambda: saved_tensors_hooks(torch.detach, torch.detach)])
@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_outlives_its_graph_even_in_an_open_block(outer, runs_backward):
    with outer(), normops.recompute():
        x = randn(12, 8) * 2
        y, h = normops.add_rms_norm(x, x, 8, randn(8))
        memories, loss = [memory_of(t) for t in (x, y, h)], (y.bfloat16() @ randn(8, 8, dtype=BF16)).sum()
        del x, y, h
        if runs_backward:
            loss.backward()
        else:
            del loss
        assert not any(memory() for memory in memories)


def test_calls_with_no_backward_or_no_kernel():
    x = randn(12, 8)
    expected = normops.rms_norm(x, 8)
    with normops.recompute():
        with torch.inference_mode():
            same_bits(normops.rms_norm(x, 8), expected)
        same_bits(normops.rms_norm(x.detach(), 8), expected)
        with normops.use_backend("reference"):
            assert not frees_output(layer_norm)

    def function(x):
        with normops.recompute():
            return normops.rms_norm(x, 8).sin().sum()

    assert_close(torch.func.grad(function)(x), torch.autograd.grad(function(x), x)[0])


@pytest.mark.parametrize("block_is", ["outside", "inside", "inside_with_a_graph_break"])
def test_torch_compile(block_is):
    torch.compiler.reset()
    graphs, model, x = [], nn.Sequential(normops.LayerNorm(8), nn.Linear(8, 8)), randn(12, 8)

    def inside(x):
        with normops.recompute():
            y = model[0](x)
            if block_is == "inside_with_a_graph_break":
                torch._dynamo.graph_break()
            return model[1](y)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = block_is != "inside_with_a_graph_break"
    compiled = torch.compile(model if block_is == "outside" else inside, backend=backend, fullgraph=whole)
    expected = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])
    for context in contextlib.nullcontext, normops.recompute, normops.recompute:
        with context():
            loss = compiled(x).sin().sum()
        assert_close(torch.autograd.grad(loss, [x, *model.parameters()]), expected)
    assert len(graphs) == (1 if whole else 2)


def test_a_compiled_layer_may_save_the_output():
    torch.compiler.reset()
    multiply = torch.compile(lambda y, weight: y * weight, backend="aot_eager")
    assert frees_output(layer_norm, lambda y: multiply(y, randn(3, 8, 16)))


def test_compiled_autograd():
    torch.compiler.reset()
    x, weight = randn(12, 8), randn(8, 8)
    expected = torch.autograd.grad((normops.rms_norm(x, 8) @ weight).sin().sum(), [x, weight])
    with normops.recompute():
        loss = (normops.rms_norm(x, 8) @ weight).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close((x.grad, weight.grad), expected)


def test_other_kinds_of_saved_tensor_and_anomaly_detection():
    def layer(y):
        sparse = (randn(5, 24) * 2).relu().to_sparse()
        nested = torch.nested.as_nested_tensor([y[0], y[1, :3]], layout=torch.jagged)
        pairs = torch.view_as_complex(y.view(-1, 2))
        return torch.sparse.mm(sparse, y.view(24, 16)).sum() + nested.sin().values().sum() + pairs.abs().sum()

    with torch.autograd.set_detect_anomaly(True):
        frees_output(layer_norm, layer)
        assert frees_output(layer_norm)
