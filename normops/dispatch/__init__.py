"""What happens to a call that the fast path has not seen.

Each family has a file here that checks the call, asks runtime/route.py where it goes, and sends it there.
"""

from ..families.channels.ops import CHANNEL_BACKWARD, CHANNEL_FORWARD, CHANNEL_FORWARD_UPDATE
from ..families.groups.ops import GROUP_BACKWARD, GROUP_FORWARD, GROUP_FORWARD_UPDATE
from ..families.rows.ops import ROW_BACKWARD, ROW_FORWARD, ROW_QUANTIZE
from ..runtime.ops import register

register(ROW_FORWARD, ROW_QUANTIZE, ROW_BACKWARD)
register(CHANNEL_FORWARD, CHANNEL_FORWARD_UPDATE, CHANNEL_BACKWARD)
register(GROUP_FORWARD, GROUP_FORWARD_UPDATE, GROUP_BACKWARD)
