"""Two and three real processes on gloo, against one process on the whole batch."""

import contextlib
import copy
import datetime
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import normops
from normops.backends import native
from normops.families import collectives
from normops.families.channels.declaration import (
    ChannelBackwardInputs,
    ChannelGradients,
    ChannelOptions,
    ChannelOutputs,
    ChannelTensors,
)
from normops.families.channels.ops import CHANNEL_BACKWARD, CHANNEL_FORWARD
from normops.runtime import plans as runtime_plans
from normops.runtime import recomputing


def close(a, b):
    assert_close(a, b, atol=1e-4, rtol=1e-4)


def sync_batch_norm(rank, ranks, device, backends):
    batches = [[4] * ranks, [1, 6, 2][:ranks], [5, 0, 0][:ranks], [0, 1, 1][-ranks:]]
    for backend in backends:
        for sizes, activation in zip(batches, [None, "relu", "silu", "relu"]):
            torch.manual_seed(0)
            x, residual, grad = (torch.randn(sum(sizes), 8, 2, 4, device=device) + 3 * i for i in (1, 0, 0))
            whole = nn.BatchNorm2d(8, momentum=None, device=device)
            nn.init.normal_(whole.weight)
            ours = normops.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
            own = [t.split(sizes)[rank].clone().requires_grad_() for t in (x, residual, grad)]
            native.extension().forget()
            with (
                normops.use_backend(backend),
                mock.patch.object(runtime_plans, "build_plan", wraps=runtime_plans.build_plan) as planned,
                mock.patch.object(collectives, "gather", wraps=collectives.gather) as gather,
                mock.patch.object(collectives, "total", wraps=collectives.total) as total,
            ):
                y = ours(own[0], own[1], activation)
                y.backward(own[2])
            assert gather.call_count + total.call_count == 2
            assert {call.args[3] for call in planned.call_args_list} == {backend} - {"reference"}
            expected = normops.families.channels.formula.activate(
                whole(x.requires_grad_()) + residual.requires_grad_(), activation
            )
            expected.backward(grad)
            close([y, own[0].grad, own[1].grad], [t.split(sizes)[rank] for t in (expected, x.grad, residual.grad)])
            for mine, theirs in zip(ours.parameters(), whole.parameters()):
                dist.all_reduce(mine.grad)
                close(mine.grad, theirs.grad)
            close(ours.state_dict(), whole.state_dict())


def many_float16_values(rank, ranks, device, backends):
    torch.manual_seed(0)
    x = (torch.randn(ranks, 2, 70000, device=device) + 2).half()
    y = normops.SyncBatchNorm(2, device=device)(x[rank : rank + 1])
    assert_close(y, nn.BatchNorm1d(2, device=device)(x.float())[rank : rank + 1].half())


def second_derivatives(rank, ranks, device, backends):
    torch.manual_seed(0)
    x, results = torch.randn(ranks, 3, 4, device=device, dtype=torch.float64), []
    for norm, input in (normops.SyncBatchNorm(4), x[rank]), (nn.BatchNorm1d(4), x.flatten(0, 1)):
        input = input.clone().requires_grad_()
        (grad,) = torch.autograd.grad(norm.to(x)(input).sin().sum(), input, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), input)
    close(results[0], results[1].view_as(x)[rank])


def compiled_sync_batch_norm(rank, ranks, device, backends):
    torch.manual_seed(rank)
    x = torch.randn(3 + rank, 4, device=device, requires_grad=True)
    for backend in None, "reference":
        results = []
        for wrap in lambda norm: norm, lambda norm: torch.compile(norm, backend="aot_eager", fullgraph=True):
            with normops.use_backend(backend):
                y = wrap(norm := normops.SyncBatchNorm(4, device=device))(x, activation="silu")
            results.append([y, torch.autograd.grad(y.sin().sum(), x), norm.state_dict()])
        close(*results)


def sharded_rows(rank, ranks, device, backends):
    mesh = init_device_mesh(torch.device(device).type, (ranks,))
    torch.manual_seed(0)
    x, residual, grad = (torch.randn(6, 7, 12, device=device) for _ in range(3))
    scale = torch.randn(6, 1, 12, device=device)
    weight = torch.randn(12, device=device)
    whole = [t.requires_grad_() for t in (x, residual, weight, scale)]

    def function(x, residual, weight, scale):
        return normops.add_layer_norm(x, residual, [12], weight, weight, scale=scale)[0]

    expected = function(*whole)
    expected = [expected, *torch.autograd.grad(expected, whole, grad)]
    for dim in 0, 1, 2:
        layouts = [Shard(dim), Shard(dim), Replicate(), Shard(0) if dim == 0 else Replicate()]
        parts = [distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in zip(whole, layouts)]
        incoming = distribute_tensor(grad, mesh, [Shard(dim)])
        with CommDebugMode() as traffic:
            y = function(*parts)
            grads = torch.autograd.grad(y, parts, incoming)
        if dim < 2:
            assert (traffic.get_total_counts(), y.placements) == (0, (Shard(dim),))
        close([t.full_tensor() for t in (y, *grads)], expected)

    ones = distribute_tensor(torch.ones(6, 40, device=device), mesh, [Shard(0)])
    y, h = (result.full_tensor() for result in normops.add_rms_norm(ones, None, [40], dropout_p=0.5))
    assert h.unique().tolist() == [0, 2]
    close(y, nn.functional.rms_norm(h, [40]))

    stock = nn.RMSNorm(12, device=device)
    ours = parallelize_module(normops.RMSNorm(12, device=device), mesh, SequenceParallel())
    y = ours(distribute_tensor(x.detach(), mesh, [Shard(1)]))
    y.to_local().sin().sum().backward()
    stock(x).sin().sum().backward()
    close([y.full_tensor(), ours.weight.grad.full_tensor()], [stock(x), stock.weight.grad])


def data_parallel(rank, ranks, device, backends):
    mesh = init_device_mesh(torch.device(device).type, (ranks,))

    def shard(model):
        for module in model[1], model[4], model:
            fully_shard(module, mesh=mesh)
        return model

    for wrap in nn.parallel.DistributedDataParallel, shard:
        outputs = []
        for library in nn, normops:
            torch.manual_seed(0)
            layers = [nn.Linear(6, 12), library.LayerNorm(12), library.BatchNorm1d(12), nn.Tanh(), library.RMSNorm(12)]
            model = wrap(nn.Sequential(*layers).to(device))
            optimiser = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(rank)
            for _ in range(3):
                optimiser.zero_grad()
                (y := model(torch.randn(5, 6, device=device))).sin().mean().backward()
                optimiser.step()
            outputs.append(y)
        close(*outputs)


def recomputed(rank, ranks, device, backends):
    """FSDP frees a norm's parameters before the next layer's forward, and gathers them after that layer's backward."""
    mesh = init_device_mesh(torch.device(device).type, (ranks,))

    def shard_each_layer(model, **options):
        for module in *model, model:
            fully_shard(module, mesh=mesh, **options)
        return model

    def shard_in_pairs(model):
        return shard_each_layer(nn.Sequential(model[:3], model[3:5], model[5:]))

    in_bfloat16 = functools.partial(shard_each_layer, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for wrap in nn.parallel.DistributedDataParallel, shard_each_layer, shard_in_pairs, in_bfloat16:
        results, synchronised = [], wrap is not nn.parallel.DistributedDataParallel  # which refuses that on a CPU
        batch_norm = normops.SyncBatchNorm if synchronised else normops.BatchNorm1d
        for block in contextlib.nullcontext, normops.recompute:
            torch.manual_seed(0)
            norms = normops.LayerNorm(12), batch_norm(12), normops.RMSNorm(12)
            layers = [nn.Linear(12, 12), *(layer for norm in norms for layer in (norm, nn.Linear(12, 12)))]
            model = wrap(nn.Sequential(*layers).to(device))
            optimiser = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(rank)
            with (
                mock.patch.object(collectives, "gather", wraps=collectives.gather) as gather,
                mock.patch.object(recomputing, "_repeat", wraps=recomputing._repeat) as repeat,
            ):
                for _ in range(2):
                    optimiser.zero_grad()
                    with block():
                        loss = model(torch.randn(64 + rank, 12, device=device)).sin().mean()
                    loss.backward()
                    optimiser.step()
            assert gather.call_count == 2 * synchronised
            assert repeat.call_count == (2 * len(norms) if block is normops.recompute else 0)
            results.append([x.to_local() if isinstance(x, DTensor) else x for x in model.state_dict().values()])
        assert_close(*results, atol=0, rtol=0)


def lora_fine_tuning(rank, ranks, device, backends):
    """The manual's recipe for a language model: PEFT, FSDP2 and recompute."""
    import peft
    import transformers

    mesh = init_device_mesh(torch.device(device).type, (ranks,))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config, results = transformers.Qwen3Config(vocab_size=64, num_hidden_layers=2, head_dim=16, **sizes), []
    for fused in None, "before PEFT", "after PEFT":
        torch.manual_seed(0)
        base = transformers.Qwen3ForCausalLM(config).to(device)
        if fused == "before PEFT":
            normops.fuse(base)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
        if fused == "after PEFT":
            normops.fuse(model)
        for module in *base.model.layers, model:
            fully_shard(module, mesh=mesh)
        optimiser = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1.0)
        torch.manual_seed(rank)
        with mock.patch.object(recomputing, "_repeat", wraps=recomputing._repeat) as repeat:
            for _ in range(2):
                optimiser.zero_grad()
                tokens = torch.randint(64, (2, 16), device=device)
                with normops.recompute():
                    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
                loss.backward()
                optimiser.step()
        assert repeat.called == bool(fused)
        results.append([loss, *(x.full_tensor() for x in model.parameters())])
    close(results[1:], results[:1] * 2)


CHECKS = [
    sync_batch_norm,
    many_float16_values,
    second_derivatives,
    compiled_sync_batch_norm,
    sharded_rows,
    data_parallel,
    recomputed,
]


def worker(rank, ranks, transport, store, checks):
    torch.set_num_threads(1)
    device, backends = "cpu", ["cpu", "reference", *(["triton"] if os.environ.get("TRITON_INTERPRET") else [])]
    if transport == "nccl":
        torch.cuda.set_device(device := f"cuda:{rank}")
        backends = [name for name in ("triton", "cuda", "reference") if not normops.backends.choice.unavailable(name)]
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group(transport, f"file://{store}", timeout, ranks, rank)
    for check in checks:
        check(rank, ranks, device, backends)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(("transport", "ranks"), [("gloo", 2), ("gloo", 3), ("nccl", 2)])
def test_ranks_agree_with_one_process(transport, ranks, tmp_path):
    if transport == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    checks = CHECKS if ranks == 2 else [sync_batch_norm, sharded_rows]  # only these split their data unevenly
    mp.spawn(worker, (ranks, transport, tmp_path / "store", checks), ranks)  # raises if any rank does


def test_lora_fine_tuning_on_two_ranks(tmp_path):
    mp.spawn(worker, (2, "gloo", tmp_path / "store", [lora_fine_tuning]), 2)


@pytest.mark.parametrize("sizes", [(3, 0, 4), (2100, 1)], ids=str)
def test_each_back_end_merges_the_moments_of_ranks(kernels, sizes):
    """The ranks' parts, taken in turn by one process, so that every back end is covered."""
    x = torch.randn(sum(sizes), 8, device=kernels.device).add_(5).requires_grad_()
    grad, o, name = torch.randn_like(x), ChannelOptions(True, 0.1, 1e-5), kernels.name
    parts = x.detach().split(sizes)
    own = [CHANNEL_FORWARD(ChannelTensors(p), o, name, ChannelOutputs(own_moments=True)) for p in parts]
    moments, wanted = torch.stack([outputs.own_moments for outputs in own]), ChannelOutputs(output=True, stats=True)
    results = [CHANNEL_FORWARD(ChannelTensors(p, moments=moments), o, name, wanted) for p in parts]
    saved = [
        ChannelBackwardInputs(g, p, None, None, None, r.stats, None)
        for g, p, r in zip(grad.split(sizes), parts, results)
    ]
    means = sum(CHANNEL_BACKWARD(s, o, name, ChannelGradients(own_means=True)).own_means for s in saved)
    grads = [CHANNEL_BACKWARD(s._replace(means=means), o, name, ChannelGradients(d_input=True)).d_input for s in saved]
    y = nn.functional.batch_norm(x, None, None, training=True)
    close([torch.cat([r.output for r in results]), torch.cat(grads)], [y, *torch.autograd.grad(y, x, grad)])


def test_the_converter_keeps_state_and_refuses_what_it_would_lose():
    class Activated(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(4)
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(super().forward(x))

    model, x = nn.Sequential(nn.BatchNorm1d(4), Activated()), torch.randn(5, 4)
    expected, weight = copy.deepcopy(model)(x), model[0].weight
    with pytest.raises(TypeError, match="1 is a Activated, whose own forward would be lost"):
        normops.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d
    normops.patch(model)
    normops.SyncBatchNorm.convert_sync_batchnorm(model)
    assert all(isinstance(norm, normops.SyncBatchNorm) for norm in model)
    assert model[0].weight is weight
    close(model(x), expected)
    normops.unpatch(model)
    assert all(isinstance(norm, nn.SyncBatchNorm) for norm in model)
    close(model(x), expected)
