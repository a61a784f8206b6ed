"""The limits on a decoded image."""

from batchwire._core.text import byte_size
from batchwire_server.core.limits import MAX_PIXELS, MAX_SAMPLE_BYTES
from batchwire_server.errors import BadSample


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(
            f"an image of {width:,} x {height:,} pixels is over the limit of {MAX_PIXELS:,}"
        )


def check_decoded_bytes(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise BadSample(
            f"it decodes to {byte_size(size)}; the limit is {byte_size(MAX_SAMPLE_BYTES)}"
        )
