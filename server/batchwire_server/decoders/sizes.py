"""The limit on a decoded image."""

from batchwire_server.core.limits import MAX_PIXELS
from batchwire_server.errors import BadSample


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(
            f"an image of {width:,} x {height:,} pixels is over the limit of {MAX_PIXELS:,}"
        )
