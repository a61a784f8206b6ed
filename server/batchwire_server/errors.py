"""What goes wrong in the server, by who can put it right."""

import os
from pathlib import Path


class SetupError(Exception):
    """The operator's to fix: a configuration, a dataset's files, an address."""


class BadSample(Exception):
    """One sample's content is wrong. Reading it again would not help, unlike after an OSError."""


class Refused(Exception):
    """A trainer's request cannot work."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class NotFound(Refused):
    pass


class OverLimit(Refused):
    pass


class Unavailable(Refused):
    """Not here and now; the trainer should ask again."""


class Unauthenticated(Refused):
    pass


class Forbidden(Refused):
    pass


class OtherData(Refused):
    """The trainer expects another fingerprint."""


def cannot_read(path: Path | str, error: OSError) -> SetupError:
    return SetupError(
        f"cannot read {error.filename or path} as user id {os.getuid()}: {error.strerror or error}"
    )
