"""Edit the statements of a method that make up a chain, into calls of `chains`."""

from .channel_norms import Link
from .methods import EditedMethod, edited
from .syntax import ChainSites

__all__ = ["ChainSites", "EditedMethod", "Link", "edited"]
