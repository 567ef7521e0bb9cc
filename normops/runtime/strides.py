"""A guard that Inductor omits before torch 2.16, added to the graphs that hold one of our ops."""

import itertools

from torch import Tensor, fx


def guard_constant_strides(graph: fx.Graph) -> None:
    """Make the graph recompile when a size changes that a constant stride of a 4-D input was derived from.

    Where Inductor saves an image channels-last, the backward is compiled for the strides of the first call, though its
    sizes stay symbolic. torch's own BatchNorm happens to compare the two, which makes this guard. An op does not.
    """
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if not any(getattr(node.target, "namespace", None) == "normops" for node in graph.nodes):
        return
    for node in graph.find_nodes(op="placeholder"):
        image = node.meta.get("val")
        if isinstance(image, Tensor) and image.dim() == 4 and all(isinstance(stride, int) for stride in image.stride()):
            for fast, slow in itertools.pairwise(sorted(range(4), key=image.stride)):
                guard_or_false(image.stride(slow) == image.stride(fast) * image.size(fast))
