"""What every stream of a job must have in common with its first."""

from __future__ import annotations

from batchwire._core.errors import DataError
from batchwire._core.text import printable
from batchwire._transport.connection import log
from batchwire.v1 import batchwire_pb2 as pb

_MEANINGS = {
    "content_digest": "holds other data: its content digest is not",
    "code_digest": "has other code: its code digest is not",
    "statistics_digest": "holds other data: its training split gives another mean than",
    "kinds_digest": "has other `kinds` for the fields than",
}


class Agreement:
    """The server checks what the job names. The rest is known only once a stream has opened."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self.versions: list[str] = []

    def check(self, address: str, job: pb.Job, opened: pb.Opened) -> None:
        """Raises DataError. A digest that a server does not give is not compared."""
        given = {name: digest for name in _MEANINGS if (digest := getattr(opened, name))}
        for name, digest in given.items():
            if self._digests.get(name, digest) != digest:
                raise DataError(f"{address} {_MEANINGS[name]} what this job began with")
        if not opened.content_digest and (job.kinds or job.HasField("key_subset")):
            # It would pass over what it does not know.
            raise DataError(f'{address} is too old for kinds and for subset_by="key"')
        if job.HasField("indices") and not opened.serving_processes:
            raise DataError(f"{address} is too old for indices")
        self._digests.update(given)
        if opened.server_version in self.versions:
            return
        if self.versions:
            log.warning(
                "%s runs batchwire %s, and this job began on %s. The samples and the random draws "
                "are the same, but pixels may differ slightly.",
                *(address, printable(opened.server_version), printable(self.versions[0])),
            )
        else:
            for note in opened.notes:
                log.warning("%s", printable(note))
        self.versions.append(opened.server_version)
