"""Measure what `fuse` would gain on the user's own call of their own model."""

from .measuring import measure, profile
from .report import NormCalls, Profile

__all__ = ["NormCalls", "Profile", "measure", "profile"]
