"""Locations of data, which are local paths or paths in a bucket, and how they are parsed."""

import functools
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from batchwire_server.storage.base import Storage
from batchwire_server.storage.buckets import web_paths
from batchwire_server.storage.buckets.bucket_settings import Route
from batchwire_server.storage.buckets.bucket_storage import Bucket
from batchwire_server.storage.buckets.remote_storage import RemoteStorage
from batchwire_server.storage.hub import hub_urls
from batchwire_server.storage.hub.pinned_revisions import PinnedRevisions
from batchwire_server.storage.local_files import LOCAL

_SCHEMES = ("s3", "gs", "az", "hf", "https", "http")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://([^/]*)/?(.*)", re.DOTALL)
_HOST = re.compile(r"[A-Za-z0-9._-]+(:\d+)?|\[[0-9A-Fa-f:]+\](:\d+)?")
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
MAX_PATHS_IN_RANGE = 1_000_000


@functools.total_ordering
@dataclass(frozen=True)
class BucketPath:
    """A path in a bucket, on a web server or in a repository of the Hugging Face Hub.

    It has those methods of `pathlib.Path` that need no I/O. For the rest, use the functions in
    files.py, which accept both kinds of path.
    """

    bucket: RemoteStorage
    key: str

    def __str__(self) -> str:
        return self.bucket.shown(self.key)

    def __repr__(self) -> str:
        return repr(self.bucket.resolved(self.key))

    def __lt__(self, other: Any) -> bool:
        """Compare component by component, as `pathlib.Path` does."""
        return str(self).split("/") < str(other).split("/")

    def __truediv__(self, name: str | PurePosixPath | Path) -> "BucketPath":
        return BucketPath(self.bucket, self.bucket.join(self.key, str(name)))

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, posixpath.dirname(self.key))

    @property
    def parents(self) -> list["BucketPath"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.bucket.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "BucketPath":
        """Return this path with its last component replaced."""
        return self.parent / name

    def with_suffix(self, suffix: str) -> "BucketPath":
        """Return this path with its extension replaced."""
        return self.with_name(self.stem + suffix)


Location = Path | BucketPath


def address_of(path: Location) -> tuple[Storage, str]:
    """Return the storage that holds a path, and the path's address in that storage."""
    return (path.bucket, path.key) if isinstance(path, BucketPath) else (LOCAL, str(path))


def location_of(storage: Storage, address: str) -> Location:
    """Return the path for an address in a storage. This is the inverse of `address_of`."""
    return BucketPath(storage, address) if isinstance(storage, RemoteStorage) else Path(address)


def resolved(path: Location) -> str:
    """Return a name for the path that is unique across all storages."""
    storage, address = address_of(path)
    return storage.resolved(address)


def below(path: Location, folder: Location) -> str:
    """Return `path` relative to a folder that contains it."""
    return str(PurePosixPath(address_of(path)[1]).relative_to(address_of(folder)[1]))


def paths_within(addresses: Sequence[str]) -> list[str]:
    """Return the files' addresses without the folders that all of them share."""
    shared = posixpath.commonprefix(list(addresses)).rfind("/") + 1
    return [address[shared:] for address in addresses]


def is_url(text: str) -> bool:
    """Return whether the text starts with a scheme and "://", whether or not it is supported."""
    return bool(_URL.fullmatch(text))


def parse(
    text: str,
    base: Path,
    route_of: Callable[[str], Route],
    revisions: PinnedRevisions | None = None,
) -> Location:
    """Parse a URL, or a local path that may be relative to `base`.

    `route_of` returns the storage settings for a scheme. A revision on the Hub is resolved to a
    commit, unless `revisions` already has it. Raises ValueError for a URL that is malformed or not
    supported.
    """
    if not (url := _URL.fullmatch(text)):
        return base / Path(text).expanduser()
    scheme, host, key = url[1].lower(), url[2], url[3]
    if scheme not in _SCHEMES:
        known = ", ".join(f"{each}://" for each in _SCHEMES)
        raise ValueError(f"{scheme}:// cannot be read. A URL may start with {known}")
    if scheme == "hf":
        named = hub_urls.parse(f"{host}/{key}")
        repository = (revisions or PinnedRevisions()).pin(named.repository, named.revision)
        return BucketPath(repository, "") / named.path
    is_web = scheme in ("http", "https")
    # Paths appear in logs and errors, so a URL that may hold a secret is refused, and not quoted.
    if not _HOST.fullmatch(host) or (":" in host and not is_web):
        what = "host" if is_web else "bucket"
        raise ValueError(
            f"expected a {what}'s name after {scheme}://, and no password. Credentials come from "
            "the environment, and an endpoint from the key `storage`"
        )
    if is_web and ("?" in key or "#" in key):
        raise ValueError(f"a URL at {host} has a ? or #. Signed URLs cannot be served")
    written, key = web_paths.parse(f"/{key}") if is_web else ("", key.lstrip("/"))
    return BucketPath(Bucket(scheme, host, route_of(scheme), written), "") / key


def expand_ranges(text: str) -> list[str]:
    """Expand each numeric range in braces, and return all resulting paths.

    For example, shard-{08..10}.tar becomes shard-08.tar, shard-09.tar and shard-10.tar. Raises
    ValueError if a range runs backwards, or if there are too many paths.
    """
    start, *rest = _RANGE.split(text)
    texts = [start]
    for first, last, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        numbers = range(int(first), int(last) + 1)
        if not numbers:
            raise ValueError(f"the range {{{first}..{last}}} runs backwards")
        if len(texts) * len(numbers) > MAX_PATHS_IN_RANGE:
            raise ValueError(f"ranges may name at most {MAX_PATHS_IN_RANGE:,} files")
        is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if is_padded else 0
        texts = [f"{each}{number:0{width}}{after}" for each in texts for number in numbers]
    return texts
