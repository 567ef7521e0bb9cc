"""Fuse models from timm, transformers and diffusers, and compare each with its stock self.

    python bench/equivalence.py [NAME ...] [--compile]

The models are small or cut down, with random weights. Each takes a step in training and in evaluation. Its outputs,
gradients and buffers must be as close to the float64 ones as the stock model's are. Exits non-zero if any is not.
"""

import argparse
import copy
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import transformers
from torch import Tensor, nn

import normops

Case = tuple[nn.Module, dict[str, Any]]  # a model and its inputs

TIMM = """resnet18 resnet26d seresnet18 res2net50_14w_8s resnetv2_18 densenet121 dla34 regnety_002 mobilenetv2_050
mobilenetv3_small_050 mobilenetv4_conv_small efficientnet_b0 ghostnet_050 repvgg_a0 hrnet_w18_small cs3darknet_s
convnext_atto convnextv2_atto edgenext_xx_small mobilevit_xxs efficientvit_b0 poolformerv2_s12 pvt_v2_b0
resnet50_gn resnetv2_50d_gn""".split()
TIMM_WITH_IMAGE_SIZE = "vit_tiny_patch16_224 eva02_tiny_patch14_224 xcit_nano_12_p16_224 mixer_s32_224".split()
DECODERS = """llama qwen3 gemma2 gemma3_text mistral phi3 olmo2 cohere nemotron gpt_neox stablelm granite gpt2 opt
qwen3_next mamba2""".split()
ENCODERS = "bert roberta modernbert deberta-v2".split()
SMALL = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
OWN_SIZES: dict[str, dict[str, Any]] = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "qwen3_next": {"num_experts": 0, "layer_types": ["linear_attention", "full_attention"]},
    "t5": {"d_ff": 48, "d_kv": 8},
    "whisper": {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 10},
    "vit": {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 48, "image_size": 64},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]},
    "convnext": {"hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_scale_init_value": 0.5},
    "mobilenet_v2": {"depth_multiplier": 0.35},
}


def images(size: int = 64) -> Tensor:
    return torch.randn(4, 3, size, size)


def from_timm(name: str) -> Case:
    size = 56 if "patch14" in name else 64
    return timm.create_model(name, **({"img_size": size} if name in TIMM_WITH_IMAGE_SIZE else {})), {"x": images(size)}


def from_transformers(name: str) -> Case:
    ids = torch.randint(3, 99, (2, 9))
    reads_text = name in (*DECODERS, *ENCODERS, "t5")
    inputs = {"input_ids": ids} if reads_text else {"pixel_values": images()}
    if name in ("t5", "whisper"):
        inputs = (inputs if reads_text else {"input_features": torch.randn(2, 80, 20)}) | {"decoder_input_ids": ids}
    config = transformers.AutoConfig.for_model(name, **(SMALL if reads_text else {}) | OWN_SIZES.get(name, {}))
    return transformers.AutoModel.from_config(config), inputs


def from_diffusers(name: str) -> Case:
    latents, text, step = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 32), torch.tensor([3, 7])
    video, conditions = torch.randn(2, 4, 1, 8, 8), {"timestep": step, "encoder_hidden_states": text}
    pooled = conditions | {"pooled_projections": torch.randn(2, 32)}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4, "out_channels": 4}
    if name == "unet":
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
        unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, **blocks)
        return unet, {"sample": latents, **conditions}
    if name == "vae":
        return diffusers.AutoencoderKL(block_out_channels=[32]), {"sample": images(8)}
    if name == "unconditional_unet":
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
        unet = diffusers.UNet2DModel(8, 4, block_out_channels=[32], resnet_time_scale_shift="scale_shift", **blocks)
        return unet, {"sample": latents, "timestep": step}
    if name == "sd3":
        sizes = {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32}
        sd3 = diffusers.SD3Transformer2DModel(8, num_layers=2, qk_norm="rms_norm", **heads, **sizes)
        return sd3, {"hidden_states": latents, **pooled}
    if name == "dit":
        dit = diffusers.DiTTransformer2DModel(num_layers=2, sample_size=8, **heads)
        return dit, {"hidden_states": latents, "timestep": step, "class_labels": step}
    if name == "wan":
        wan = diffusers.WanTransformer3DModel(num_layers=2, text_dim=32, freq_dim=16, ffn_dim=48, **heads)
        return wan, {"hidden_states": video, **conditions}
    vae = diffusers.AutoencoderKLWan(8, 4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False])
    return vae, {"sample": video[:, :3]}


CASES: dict[str, Callable[[], Case]] = {
    f"{build.__name__.removeprefix('from_')}/{name}": functools.partial(build, name)
    for build, names in (
        (from_timm, TIMM + TIMM_WITH_IMAGE_SIZE),
        (from_transformers, [*DECODERS, *ENCODERS, "t5", "whisper", "vit", "resnet", "convnext", "mobilenet_v2"]),
        (from_diffusers, ["unet", "unconditional_unet", "vae", "sd3", "dit", "wan", "wan_vae"]),
    )
    for name in names
}


def step(model: nn.Module, inputs: dict[str, Any], dtype: torch.dtype) -> list[Tensor]:
    """The output, all the gradients as one vector, and the buffers."""
    torch.manual_seed(1)
    output = model(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    y = output if isinstance(output, Tensor) else output[0]
    loss = (y * torch.arange(y.numel()).cos().view(y.shape).to(y)).sum()
    grads = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)
    buffers = [buffer.flatten().double() for buffer in model.buffers()]
    return [y.detach(), torch.cat([grad.flatten() for grad in grads]), torch.cat([*buffers, torch.ones(1)])]


def excess(stock: nn.Module, fused: nn.Module, inputs: dict[str, Any]) -> float:
    """The fused model's largest error, as a share of what is allowed. A ReLU that flips changes a gradient by more."""
    fused.load_state_dict(stock.state_dict())  # all three start from the same buffers, to the last bit
    exact = step(copy.deepcopy(stock).double(), inputs, torch.float64)
    flips = any(isinstance(module, (nn.ReLU, nn.ReLU6)) for module in stock.modules())
    theirs, ours = step(stock, inputs, torch.float32), step(fused, inputs, torch.float32)
    return max(
        float((found - wanted).norm() / (2 * (usual - wanted).norm() + floor * wanted.norm()))
        for found, usual, wanted, floor in zip(ours, theirs, exact, (1e-5, 2e-2 if flips else 1e-5, 1e-5))
    )


def compare(name: str, compiled: bool) -> bool:
    torch.manual_seed(0)
    stock, inputs = CASES[name]()
    for parameter in stock.parameters():  # many start at zero, which would hide the layers before them
        parameter.detach().add_(0.02 * torch.randn_like(parameter))
    fused, start = copy.deepcopy(stock), time.process_time()
    report: Any = normops.fuse(fused).fuse_report
    seconds = time.process_time() - start
    if compiled:
        torch.compiler.reset()
        fused.compile(backend="aot_eager")
    shares = [excess(stock.train(training), fused.train(training), inputs) for training in (True, False)]
    matches = all(share <= 1 for share in shares)
    errors = f"error over bound {shares[0]:.2f} in training, {shares[1]:.2f} in evaluation"
    chain_count = sum(" + " in entry.detail for entry in report.changed)
    print(f"{name:32} {chain_count:4} chains in {seconds:.2f} s; {errors}{'' if matches else ': DIFFERS'}")
    return matches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as timm/resnet18; by default all")
    parser.add_argument("--compile", action="store_true", help="trace the fused model with Dynamo and AOTAutograd")
    arguments = parser.parse_args()
    names = arguments.names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        matched = sum(compare(name, arguments.compile) for name in names)
    print(f"{matched} of {len(names)} models match")
    raise SystemExit(matched < len(names))


if __name__ == "__main__":
    main()
