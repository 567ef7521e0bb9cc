"""Formulas in a normal form, so that two ways to write the same norm compare equal.

A formula is a sum of terms. A term is a coefficient times a product of powers of atoms, and an atom is whatever cannot
be multiplied out: a tensor, a mean, the base of a root, or an activation.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..report import Unproved

_MOST_TERMS = 200


class Axis(NamedTuple):
    """A dimension of the input, or one of the two parts of a dimension that is cut into groups."""

    name: int | str
    size: int | None = None  # None where the formula must hold for every size


class Atom(NamedTuple):
    kind: str
    operand: Hashable
    axes: frozenset[Axis]  # those along which it varies


Product = frozenset[tuple[Atom, float]]  # each atom with its exponent


class Formula:
    def __init__(self, terms: Mapping[Product, float]) -> None:
        if len(terms) > _MOST_TERMS:
            raise Unproved("its formula is too long for a norm")
        self.terms = dict(terms)
        # Coefficients such as sqrt(64) ** 2 / 64 are equal up to float64's rounding.
        self._key = frozenset((product, f"{coefficient:.11e}") for product, coefficient in terms.items())

    @classmethod
    def constant(cls, value: float) -> "Formula":
        return cls({frozenset(): float(value)} if value else {})

    @classmethod
    def atom(cls, kind: str, operand: Hashable, axes: Iterable[Axis]) -> "Formula":
        return cls({frozenset({(Atom(kind, operand, frozenset(axes)), 1.0)}): 1.0})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def offset(self) -> float:
        """The constant term."""
        return self.terms.get(frozenset(), 0.0)

    def atoms(self) -> Iterator[Atom]:
        return (atom for product in self.terms for atom, _ in product)

    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for atom in self.atoms() for axis in atom.axes)

    def __add__(self, other: "Formula") -> "Formula":
        return _sum([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Formula") -> "Formula":
        return self + other * Formula.constant(-1)

    def __mul__(self, other: "Formula") -> "Formula":
        return _sum(
            (_multiply(left, right), a * b) for left, a in self.terms.items() for right, b in other.terms.items()
        )

    def __pow__(self, exponent: float) -> "Formula":
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        # The base is scaled to a largest coefficient of one, so that a sum and a mean of squares give the same atom.
        scale = max((coefficient for product, coefficient in self.terms.items() if product), default=0.0)
        if scale <= 0 or exponent not in (0.5, -0.5, -1):
            raise Unproved(f"it takes a power of {exponent}, which no norm does")
        if len(self.terms) == 1 and all(atom.kind == "base" for atom in self.atoms()):
            factors = next(iter(self.terms))
        else:
            factors = frozenset({(Atom("base", self * Formula.constant(1 / scale), self.axes()), 1.0)})
        return Formula({frozenset((atom, power * exponent) for atom, power in factors): scale**exponent})

    def mean(self, axes: frozenset[Axis]) -> "Formula":
        """The mean is linear, so it takes in only the factors that vary along `axes`."""
        terms = []
        for product, coefficient in self.terms.items():
            if varying := frozenset(factor for factor in product if factor[0].axes & axes):
                left = frozenset(axis for atom, _ in varying for axis in atom.axes) - axes
                product = _multiply(product - varying, frozenset({(Atom("mean", (varying, axes), left), 1.0)}))
            terms.append((product, coefficient))
        return _sum(terms)

    def through(self, activation: str) -> "Formula":
        return Formula.atom(activation, self, self.axes())


def _multiply(left: Product, right: Product) -> Product:
    powers = dict(left)
    for atom, power in right:
        if power * powers.get(atom, 0) < 0:  # x / x is not one where x is zero
            raise Unproved("it divides by a value that it also multiplies by")
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(powers.items())


def _sum(terms: Iterable[tuple[Product, float]]) -> Formula:
    total: dict[Product, float] = {}
    for product, coefficient in terms:
        before = total.get(product, 0.0)
        total[product] = before + coefficient
        # In floating point, (x + 1e7) - 1e7 is a way to round x.
        if not math.isfinite(coefficient) or abs(total[product]) <= abs(before) / 8:
            raise Unproved("its terms cancel, so its result depends on how they are rounded")
    return Formula(total)
