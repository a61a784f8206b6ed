"""The server's exceptions, grouped by who can fix the problem.

    SetupError   the operator: the configuration, the data or the machine is wrong
    BadSample    the data's owner: one sample is corrupt
    Refused      the trainer: its request cannot be served

`service/rpc/status_codes.py` turns `Refused` and its subclasses into gRPC statuses.
"""

import os


class SetupError(Exception):
    """A problem for the operator to fix, such as a wrong configuration, data file or address."""


class NoRoom(SetupError):
    """The data needs more memory than this server has, or more than its state folder can take."""


class BadSample(Exception):
    """One sample's content is wrong. Reading it again would not help, unlike after an OSError."""


class MissingValue(BadSample):
    """A sample has no value for a field. A job's `where` takes that as None."""


class Refused(Exception):
    """A trainer's request cannot be served. `traceback` is set if user code caused the refusal."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class NotFound(Refused):
    """The request names something that the server does not have, such as a dataset or split."""


class OverLimit(Refused):
    """The request exceeds one of the server's limits."""


class Unavailable(Refused):
    """This server cannot answer at the moment, and the trainer should ask again."""


class Unauthenticated(Refused):
    """The request's token is missing, wrong or revoked."""


class Forbidden(Refused):
    """The caller is known, but is not allowed to do this."""


class OtherData(Refused):
    """The server's data or user code differs from what the trainer's job began with."""


def user_id_note(path: object) -> str:
    """Return a suffix for an error message that names the server's user id, or "" for a URL.

    Two users can see different local files at the same path, as they often do in a Docker
    container.
    """
    return "" if "://" in str(path) else f", as user id {os.getuid()} sees it"


def cannot_read(path: object, error: OSError) -> SetupError:
    """Return a SetupError for an OSError. It names `path`, unless the OSError names a file."""
    path = error.filename or path
    user = "" if "://" in str(path) else f" as user id {os.getuid()}"
    return SetupError(f"cannot read {path}{user}: {error.strerror or error}")


def chain_of(error: BaseException | None) -> list[BaseException]:
    """Return the error and all errors that led to it, including those that `from None` hides."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
