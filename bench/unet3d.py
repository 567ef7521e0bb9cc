"""A 3-D UNet in the manner of nnU-Net: each convolution is followed by an InstanceNorm and a LeakyReLU."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.InstanceNorm3d(outputs, affine=True)
        self.conv2 = nn.Conv3d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.InstanceNorm3d(outputs, affine=True)
        self.activation = nn.LeakyReLU(0.01, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.norm1(self.conv1(x)))
        return self.activation(self.norm2(self.conv2(x)))


class UNet3D(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int = 3) -> None:
        super().__init__()
        levels = list(itertools.pairwise(widths))
        self.stem = Stage(1, widths[0])
        self.encoder = nn.ModuleList(Stage(narrow, wide, stride=2) for narrow, wide in levels)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(levels))
        self.decoder = nn.ModuleList(Stage(2 * narrow, narrow) for narrow, _ in reversed(levels))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.encoder:
            skips.append(x)
            x = stage(x)
        for upsample, stage in zip(self.upsamplers, self.decoder):
            x = stage(torch.cat([upsample(x), skips.pop()], dim=1))
        return self.head(x)
