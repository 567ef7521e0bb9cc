"""GroupNorm and InstanceNorm."""

from .normalizing import normalize


def group_norm(
    num_groups,
    momentum,
    eps,
    input,
    weight=None,
    bias=None,
    scale=None,
    shift=None,
    running_mean=None,
    running_var=None,
):
    """z = (xhat * weight + bias) * (1 + scale) + shift, which the activation follows, and the running statistics."""
    shape = input.value.shape
    groups = input.reshape((shape[0], num_groups, -1))
    stats_shape, count = (shape[0], num_groups, 1), groups.value.size(2)
    norm = normalize(groups, groups.mean_to(stats_shape), None, eps, stats_shape)
    xhat, modulation = norm.xhat.reshape(shape), scale + 1 if scale else 1
    outputs = {"z": (xhat * (weight or 1) + (bias or 0)) * modulation + (shift or 0)}
    if running_mean:
        for name, running, own in (
            ("running_mean", running_mean, norm.mean),
            ("running_var", running_var, norm.var * (count / (count - 1))),
        ):
            outputs[name] = running.reshape(-1) * (1 - momentum) + own.mean_to((num_groups, 1)).reshape(-1) * momentum

    def backward(dz):
        d_affine = dz * modulation
        return {
            "shift": dz,
            # The kernels sum dz and dz * xhat over each plane, and apply the weight and the bias to those sums.
            "scale": scale and dz * xhat * (weight or 1) + (dz * bias if bias else 0),
            "bias": d_affine,
            "weight": weight and d_affine * xhat,
            "input": norm.backward((d_affine * (weight or 1)).reshape(groups.value.shape)).reshape(shape),
        }

    return outputs, backward
