"""Show what a forward computes by reading its code, so that the answer holds for every input."""

from .auditor import auditor_of, verdict_on
from .verdicts import Verdict

__all__ = ["Verdict", "auditor_of", "verdict_on"]
