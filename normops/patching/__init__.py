"""Move an existing model's norms onto normops, and fuse them with their neighbours."""

from .fusing import fuse
from .report import Entry, Report
from .swapping import patch, unpatch

__all__ = ["Entry", "Report", "fuse", "patch", "unpatch"]
