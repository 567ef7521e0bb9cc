"""Which way a call goes. docs/architecture.md has the same table."""

import enum
from typing import NamedTuple


class Route(enum.Enum):
    SUBCLASS = "torch's function, on the tensors as they are"
    SHARDED = "each rank's own part of a DTensor"
    TORCH = "torch's own operator, with the formula's other steps around it"
    FORMULA = "the formula in plain PyTorch"
    FORMULA_FORWARD = "the formula for the forward, and the kernel for the backward"
    COMPOSED = "a kernel, with the formula's steps for what it does not fuse"
    KERNELS = "a back end's kernels"


class Situation(NamedTuple):
    """The facts about a call that decide its route. The defaults are those of a plain eager call."""

    has_own_meaning: bool = False  # a tensor's class redefines torch's functions
    is_sharded: bool = False  # the input is a DTensor
    needs_formula: bool = False  # a trace could not record torch's operator
    needs_torch: bool = False  # as an export does, which must load without normops
    formula_requested: bool = False  # the user named the reference back end
    inductor_takes_forward: bool = False  # it is being compiled, no back end is named, and Inductor's code is faster
    inductor_takes_backward: bool = False  # likewise, or there is no backward
    has_kernels: bool = True  # some back end has kernels for these tensors
    kernels_fuse_all: bool = True  # they support every option of the call


def choose_route(situation: Situation) -> Route:
    """The route of the first row whose condition holds."""
    table = (
        (situation.has_own_meaning, Route.SUBCLASS),
        (situation.is_sharded, Route.SHARDED),
        (situation.needs_formula, Route.FORMULA),
        (situation.needs_torch, Route.TORCH),
        (situation.formula_requested, Route.FORMULA),
        (situation.inductor_takes_forward and situation.inductor_takes_backward, Route.FORMULA),
        (not situation.has_kernels, Route.TORCH),
        (not situation.kernels_fuse_all, Route.COMPOSED),
        (situation.inductor_takes_forward, Route.FORMULA_FORWARD),
    )
    for applies, route in table:
        if applies:
            return route
    return Route.KERNELS
