"""Real models, pretrained where the weights are public, against their stock selves."""

import copy
import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import assert_same, count_ops, kernel_calls, list_fused_chains, randomised, twins

import normops

hf = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")
pytestmark = pytest.mark.filterwarnings("error:normops")

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
STOCK_NORM = re.compile(r"aten::\w*(layer_norm|rms_norm|batch_norm|group_norm|instance_norm|rsqrt)")


def tokens():
    return {"input_ids": (ids := torch.randint(3, 99, (2, 9))), "labels": ids}


def pictures():
    return {"x": torch.randn(4, 3, 64, 64)}


def small(config):
    model = hf.AutoModelForCausalLM.from_config(config(**SMALL))
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    return model


MODELS = {
    "gpt2": (lambda: hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), tokens),
    "t5": (lambda: hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), tokens),
    "resnet18": (lambda: timm.create_model("resnet18.a1_in1k", pretrained=True), pictures),
    "llama": (lambda: small(hf.LlamaConfig), tokens),
    "qwen3": (lambda: small(hf.Qwen3Config), tokens),
    "gemma": (lambda: small(hf.Gemma3TextConfig), tokens),
    "convnext": (lambda: timm.create_model("convnext_atto", ls_init_value=0.5), pictures),
    "hf convnext": (
        lambda: hf.ConvNextModel(
            hf.ConvNextConfig(hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, layer_scale_init_value=0.5)
        ),
        lambda: {"pixel_values": pictures()["x"]},
    ),
    "efficientnet": (lambda: timm.create_model("efficientnet_b0"), pictures),
}


def step(model, inputs, call=None):
    """The output, all the gradients as one vector, and the buffers."""
    torch.manual_seed(1)
    output = (model if call is None else call)(**inputs)
    names = "logits", "last_hidden_state", "sample"
    y = output if torch.is_tensor(output) else next(output[name] for name in names if name in output)
    loss = output.loss if "labels" in inputs else (y * torch.linspace(-1, 1, y.numel()).view(y.shape).to(y)).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    buffers = [buffer.flatten().to(y) for buffer in model.buffers()]
    return [y.detach(), torch.cat([grad.flatten() for grad in grads]), torch.cat([*buffers, y.new_ones(1)])]


def assert_as_exact_as_stock(stock, ours, inputs, call=None):
    """A deep network amplifies rounding, and a ReLU may flip, so float64 says how close the stock model is."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact, theirs = step(copy.deepcopy(stock).double(), wide), step(stock, inputs)
    flips = any(isinstance(module, nn.ReLU) for module in stock.modules())
    for got, usual, want, least in zip(step(ours, inputs, call), theirs, exact, (1e-5, 2e-2 if flips else 1e-5, 1e-5)):
        assert (got - want).norm() <= 2 * (usual - want).norm() + least * want.norm()


def without_dropout(model):
    """Training mode for the norms alone: compiled code and float64 draw other masks."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train()
    return model


PRETRAINED = ("gpt2", "t5", "resnet18")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.downloads] if name in PRETRAINED else []) for name in MODELS]
)
def test_patch(name, tmp_path):
    build, inputs = MODELS[name]
    ours = copy.deepcopy(stock := without_dropout(build()))
    report = normops.patch(ours)
    assert report.changed
    assert not report.skipped
    with torch.profiler.profile(acc_events=True) as profile:
        step(ours, inputs())
    names = [event.name for event in profile.events()]
    assert not list(filter(STOCK_NORM.match, names))
    assert sum(bool(re.match(r"normops::\w+_forward", name)) for name in names) == len(report.changed)
    torch.save(normops.fuse(ours).state_dict(), tmp_path / "checkpoint.pt")
    stock.load_state_dict(torch.load(tmp_path / "checkpoint.pt"))
    assert_as_exact_as_stock(stock, ours, inputs())


@pytest.mark.parametrize("training", [False, True])
def test_a_fused_language_model_compiles_whole(training):
    """Each of its layers has a wrapper, which looks at its class's forward to decide whether to checkpoint."""
    stock, inputs = small(hf.LlamaConfig).train(training), tokens() | {"use_cache": False}
    ours = normops.fuse(copy.deepcopy(stock))
    assert len(ours.fuse_report.changed) == 5
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=(counter := CompileCounterWithBackend("aot_eager")), fullgraph=True)
    if training:
        assert_close(step(ours, inputs, compiled), step(stock, inputs))
    else:
        with torch.no_grad():
            assert_close(compiled(**inputs).logits, stock(**inputs).logits)
    assert counter.frame_count == 1
    assert (
        any("normops" in str(getattr(node.target, "__module__", "")) for node in counter.graphs[0].graph.nodes)
        == training
    )


class CheckpointedLayer(hf.GradientCheckpointingLayer):
    gradient_checkpointing = True

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 8)
        self._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def forward(self, x):
        return self.norm(x).relu()


def test_a_fused_layer_is_still_checkpointed_when_compiled():
    layer, x, targets = normops.fuse(CheckpointedLayer()), torch.randn(3, 8, requires_grad=True), []
    assert list_fused_chains(layer)

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert_close(torch.compile(nn.Sequential(layer), backend=record, fullgraph=True)(x), CheckpointedLayer()(x))
    assert sum("checkpoint" in target for target in targets) == 1


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_fuse_takes_every_relu_of_resnet50(library):
    model = {
        "timm": lambda: timm.create_model("resnet50"),
        "torchvision": lambda: pytest.importorskip("torchvision").models.resnet50(),
        "transformers": lambda: hf.ResNetModel(hf.ResNetConfig()),
    }[library]()
    keys = list(model.state_dict())
    assert (len(normops.fuse(model).fuse_report.changed), len(list_fused_chains(model))) == (53, 49)
    assert not model.fuse_report.skipped
    assert list(model.state_dict()) == keys
    for training in True, False:
        with torch.profiler.profile(acc_events=True) as profile:
            model.train(training)(pictures()["x"])
        assert not [event.name for event in profile.events() if re.match("aten::(relu|add_?$)", event.name)]


def test_fuse_passes_drop_paths_that_are_off():
    torchvision = pytest.importorskip("torchvision")
    for model in timm.create_model("resnet18", drop_path_rate=0.2), torchvision.models.efficientnet_b0():
        assert not count_ops(normops.fuse(model).eval(), pictures()["x"]).keys() & {"add", "relu"}


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=[8, 16], norm_num_groups=4, **blocks)
    return model, {"sample": torch.randn(2, 3, 16, 16)}


def unet(**options):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[8, 16],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        **options,
    )
    conditions = {"timestep": torch.tensor([3, 7]), "encoder_hidden_states": torch.randn(2, 5, 8)}
    return model, {"sample": torch.randn(2, 4, 8, 8), **conditions}


def unet3d():
    model = runpy.run_path(Path(__file__).parents[2] / "bench" / "unet3d.py")["UNet3D"]([4, 8, 16])
    return model, {"x": torch.randn(2, 1, 8, 12, 16)}


# Each with the number of activations that follow no norm: those of the time embedding, in a UNet's head and 8 blocks.
GROUP_NORM_MODELS = {
    "vae": (vae, 0),
    "unet": (unet, 9),
    "unet with scale and shift": (lambda: unet(resnet_time_scale_shift="scale_shift"), 9),
    "3-D unet": (unet3d, 0),
}


@pytest.mark.parametrize("channels_last", [False, True], ids=["channels-first", "channels-last"])
@pytest.mark.parametrize("name", GROUP_NORM_MODELS)
def test_fuse_takes_every_group_norm_with_its_activation(name, channels_last):
    build, other_activations = GROUP_NORM_MODELS[name]
    stock, inputs = build()
    for parameter in stock.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    if channels_last:
        layout = torch.channels_last_3d if name == "3-D unet" else torch.channels_last
        stock.to(memory_format=layout)
        inputs = {key: x.contiguous(memory_format=layout) if x.dim() > 3 else x for key, x in inputs.items()}
    ours = normops.fuse(copy.deepcopy(stock))
    assert not ours.fuse_report.skipped
    assert any("scale + shift + silu" in entry.detail for entry in ours.fuse_report.changed) == ("scale" in name)
    assert_as_exact_as_stock(stock, ours, inputs)
    with torch.profiler.profile(acc_events=True) as profile:
        step(ours, inputs)
    names = [event.name for event in profile.events()]
    assert not list(filter(STOCK_NORM.match, names))
    assert sum(bool(re.fullmatch(r"aten::(silu|leaky_relu)_?", name)) for name in names) == other_activations
    norms = sum(isinstance(module, (nn.GroupNorm, nn.InstanceNorm3d)) for module in stock.modules())
    assert names.count("normops::group_forward") == names.count("normops::group_backward") == norms


def test_every_norm_of_stable_diffusion_is_reached():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device("meta"):
        autoencoder = diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
        denoiser = diffusers.UNet2DConditionModel(cross_attention_dim=768)
    for model, norms, with_silu in (autoencoder, 52, 50), (denoiser, 109, 45):
        report = normops.fuse(model).fuse_report
        assert (len(report.changed), report.skipped) == (norms, [])
        assert list_fused_chains(model).count("group_norm + silu") == with_silu


def test_fuse_takes_the_hardswish_after_each_batch_norm_of_mobilenet_v3():
    stock, ours = twins(without_dropout(timm.create_model("mobilenetv3_small_050")), normops.fuse)
    assert_as_exact_as_stock(stock, ours, pictures())
    assert count_ops(ours, **pictures())["hardswish"] == 1  # the head's follows a convolution


def test_a_fused_language_model_generates_the_same_tokens():
    original, fused = twins(small(hf.Qwen3Config).eval(), normops.fuse)
    ids, options = tokens()["input_ids"], {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert torch.equal(fused.generate(ids, **options), original.generate(ids, **options))
    assert kernel_calls(fused.generate, ids, **options) == 3 * len(fused.fuse_report.changed)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("transformers.models.qwen3_next.modeling_qwen3_next", "Qwen3NextRMSNormGated"),
        ("transformers.models.qwen3_5.modeling_qwen3_5", "Qwen3_5RMSNormGated"),
        ("transformers.models.kimi_linear.modeling_kimi_linear", "KimiLinearRMSNormGated"),
        ("transformers.models.nemotron.modeling_nemotron", "NemotronLayerNorm1P"),
        ("timm.layers", "LayerNormAct2d"),
        ("timm.layers", "RmsNorm2d"),
        ("timm.layers", "GroupNorm1"),
        ("timm.layers", "GroupNorm1Act"),
    ],
)
def test_a_sample_of_the_survey(module, name):
    stock, ours = twins(randomised(getattr(pytest.importorskip(module), name)(8)), normops.patch)
    inputs = [torch.randn(2, 8, 3, 8) for _ in range(2 if "Gated" in name else 1)]
    assert not isinstance(assert_same(stock, ours, *inputs), Exception)
    assert kernel_calls(ours, *inputs) == 1


def test_the_hugging_face_trainer(tmp_path):
    data = [{key: value[0] for key, value in tokens().items()} for _ in range(8)]
    ours = copy.deepcopy(stock := small(hf.LlamaConfig))
    normops.fuse(ours)
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_checkpointing": True, "use_cpu": True}
    losses, kernel_counts = [], []
    for model in stock, ours:
        arguments = hf.TrainingArguments(
            tmp_path, report_to=[], disable_tqdm=True, optim="sgd", learning_rate=0.1, **options
        )
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        with torch.profiler.profile(acc_events=True) as profile:
            losses.append(trainer.train().training_loss)
        kernel_counts.append(sum(event.name == "normops::row_backward" for event in profile.events()))
    assert kernel_counts == [0, 4 * 5]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    trainer.save_model(tmp_path / "final")
    assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict(), stock.state_dict())
