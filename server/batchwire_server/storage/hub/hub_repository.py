"""`Storage` for one dataset repository on the Hugging Face Hub, at one commit.

A path is shown with its commit, so a snapshot that saves the path reopens that commit. Its resolved
name has no commit, and its version comes from its size and content hash. So whatever is cached
about a file stays valid in every commit that leaves the file as it is.
"""

import errno
import posixpath
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchwire_server.storage.base import Entry, Folder, Kind, Version
from batchwire_server.storage.buckets.remote_storage import RemoteStorage
from batchwire_server.storage.hub.commit_tree import Contents, tree_of
from batchwire_server.storage.hub.downloads import Download
from batchwire_server.storage.hub.hub_requests import Requests


@dataclass(frozen=True)
class HubRepository(RemoteStorage):
    """A repository at a commit. It holds no token, so it is safe to log and to send to a worker."""

    endpoint: str
    repository: str
    """OWNER/NAME."""
    commit: str
    revision: str = field(compare=False)
    """The branch, tag or commit that the user named."""
    fault: tuple[int | None, str | None] | None = None
    """The error number and message, if the revision could not be resolved to a commit.

    The error is raised when the dataset is opened, so that it stops no other dataset.
    """

    scheme = "hf"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.repository.partition("/")[2]

    @property
    def api(self) -> str:
        """The URL of the repository in the Hub's API."""
        return f"{self.endpoint}/api/datasets/{self.repository}"

    def as_written(self, address: str) -> str:
        """Return the URL of an address with the revision that the user named."""
        at = "" if self.revision == "main" else f"@{urllib.parse.quote(self.revision, safe='')}"
        return f"hf://datasets/{self.repository}{at}/{address}".removesuffix("/")

    def shown(self, address: str) -> str:
        if not self.commit:
            return self.as_written(address)
        return f"hf://datasets/{self.repository}@{self.commit}/{address}".removesuffix("/")

    def resolved(self, address: str) -> str:
        return f"hf:{self.endpoint}/datasets/{self.repository}/{address}".removesuffix("/")

    def _contents(self, address: str) -> Contents | None:
        if self.fault:
            raise OSError(*self.fault, self.shown(""))
        requests = Requests(self.endpoint, self.as_written(""))
        return tree_of(self.api, self.commit).folder(address, requests)

    def entry(self, address: str) -> Entry:
        folder, name = posixpath.split(address)
        beside = self._contents(folder) or Contents()
        if version := beside.versions.get(name):
            return Entry(Kind.FILE, version)
        return Entry(Kind.FOLDER if not address or name in beside.folders else Kind.MISSING)

    def list(self, address: str) -> Folder:
        if (found := self._contents(address)) is None:
            raise OSError(errno.ENOENT, "there is no such folder", self.shown(address))
        return Folder([*found.versions], [*found.folders], None, found.versions)

    def versions(self, folder: str, names: Sequence[str]) -> Sequence[Version | None]:
        found = []
        for address in (self.join(folder, name) for name in names):
            if not (version := self.entry(address).version):
                raise OSError(errno.ENOENT, "there is no such file", self.shown(address))
            found.append(version)
        return found

    def _read_part(self, address: str, version: Version, start: int, end: int) -> bytes:
        folder = f"{self.endpoint}/datasets/{self.repository}/resolve/{self.commit}"
        requests = Requests(self.endpoint, self.shown(address))
        url = f"{folder}/{urllib.parse.quote(address)}"
        return Download(requests, url, version, start, end).read()
