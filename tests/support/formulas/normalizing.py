"""The step that every norm shares."""

from typing import NamedTuple

from error_bounds import Bounded


class Normalized(NamedTuple):
    """xhat = (x - mean) * rstd, with the statistics that gave it. RMSNorm has no mean."""

    xhat: Bounded
    mean: Bounded | None
    var: Bounded
    rstd: Bounded

    def backward(self, d_xhat):
        """The gradient of x, where the statistics are those of x."""
        shape = self.rstd.value.shape
        dx = d_xhat - self.xhat * (d_xhat * self.xhat).mean_to(shape)
        return (dx if self.mean is None else dx - d_xhat.mean_to(shape)) * self.rstd


def normalize(x, mean, var, eps, stats_shape):
    """Normalise x about `mean`, by `var` if it is given and else by x's own biased variance."""
    centered = x if mean is None else x - mean
    var = (centered * centered).mean_to(stats_shape) if var is None else var
    rstd = (var + eps).rsqrt(least=eps)
    return Normalized(centered * rstd, mean, var, rstd)
