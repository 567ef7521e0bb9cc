"""BatchNorm."""

from .normalizing import normalize


def batch_norm(
    training, momentum, eps, input, residual=None, weight=None, bias=None, running_mean=None, running_var=None
):
    """z = xhat * weight + bias + residual, which the activation follows, and the running statistics after the call."""
    channels = input.value.size(1)
    stats_shape, count = [channels] + [1] * (input.value.dim() - 2), input.value.numel() // channels
    mean, var = (input.mean_to(stats_shape), None) if training else (running_mean, running_var)
    norm = normalize(input, mean, var, eps, stats_shape)
    if training and running_mean:
        running_mean = running_mean * (1 - momentum) + norm.mean * momentum
        running_var = running_var * (1 - momentum) + norm.var * (count / (count - 1)) * momentum
    outputs = {"z": norm.xhat * (weight or 1) + (bias or 0) + (residual or 0)}
    if running_mean:
        outputs |= {"running_mean": running_mean.reshape(channels), "running_var": running_var.reshape(channels)}

    def backward(dz):
        d_xhat = dz * (weight or 1)
        d_input = norm.backward(d_xhat) if training else d_xhat * norm.rstd
        return {"input": d_input, "residual": dz, "weight": weight and dz * norm.xhat, "bias": dz}

    return outputs, backward
