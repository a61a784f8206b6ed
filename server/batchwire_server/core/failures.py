"""Why a batch could not be made, in a form that crosses pipes and the wire."""

import traceback
from typing import NamedTuple

from batchwire._core.text import printable, shorten

_MESSAGE_BYTES = 2000
_TRACEBACK_BYTES = 16_000


class Failed(NamedTuple):
    message: str
    traceback: str = ""
    patience: float = 0
    """For how many seconds it is worth trying again."""


def failed(message: str, cause: BaseException | None = None) -> Failed:
    lines = "".join(traceback.format_exception(cause)) if cause else ""
    return Failed(
        printable(shorten(message, _MESSAGE_BYTES)),
        "\n".join(map(printable, shorten(lines, _TRACEBACK_BYTES).splitlines())),
    )
