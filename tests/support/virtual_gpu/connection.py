"""Connect libcuda/ to a process that has imported torch."""

import os
import warnings

import torch

from . import convolutions, driver, kernels, operators

_ATEN = torch.library.Library("aten", "IMPL")  # its registrations last as long as this object


def connect():
    if not (torch.version.cuda or "").startswith("13."):
        raise RuntimeError(f"the virtual GPU needs a CUDA 13 build of torch, not {torch.__version__}")
    driver.set_callbacks(kernels.prepare_launch)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warnings.catch_warnings(action="ignore"):  # torch warns of overridden kernels
        if os.environ.get("HOST_ONLY"):
            convolutions.register_stubs(_ATEN)
        else:
            operators.register_cpu_kernels(_ATEN)
