"""Lists the files of one commit with few API calls.

A recursive listing takes one call for 1,000 entries, which is best for many small folders. Listing
a single folder is best for a small part of a vast repository. Which case applies is not known in
advance. So each folder that is listed singly also advances a recursive listing by one page, and a
recursive listing that is complete answers for all folders below it.
"""

import contextlib
import errno
import functools
import posixpath
import re
import threading
import urllib.parse
from dataclasses import dataclass, field

import msgspec

from batchwire_server.runtime.setup_tasks import OneAtATime
from batchwire_server.storage.base import Version
from batchwire_server.storage.buckets.remote_storage import tagged_version
from batchwire_server.storage.hub.hub_errors import NoSuchRoute
from batchwire_server.storage.hub.hub_requests import Requests

_MAX_TREES = 16
_HASH = re.compile("[0-9a-f]{40,64}")


class _Lfs(msgspec.Struct):
    oid: str


class _Entry(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    oid: str = ""
    lfs: _Lfs | None = None


@dataclass
class Contents:
    """The versions of the files in one folder by name, and the names of its subfolders."""

    versions: dict[str, Version] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


@dataclass
class _Listing:
    """A listing that is fetched page by page."""

    next_page: str
    found: dict[str, Contents]

    def advance(self, requests: Requests) -> None:
        entries, following = requests.json(self.next_page, list[_Entry])
        for entry in entries:
            folder, name = posixpath.split(entry.path)
            contents = self.found.setdefault(folder, Contents())
            if entry.type == "directory":
                contents.folders.add(name)
            elif _HASH.fullmatch(tag := entry.lfs.oid if entry.lfs else entry.oid):
                contents.versions[name] = tagged_version(entry.size, tag)
            else:
                cause = f"the Hub hides the hash of {entry.path}. Is the dataset gated?"
                raise OSError(errno.EACCES, cause, requests.shown)
        self.next_page = following


class CommitTree:
    """The folders of one commit that have been listed so far. A commit never changes."""

    def __init__(self, api: str, commit: str) -> None:
        """`api` is the URL of the repository in the Hub's API."""
        self._api, self._commit = api, commit
        self._listed: dict[str, Contents] = {}
        self._recursive: dict[str, _Listing] = {}
        self._last_asked, self._one_at_a_time = "", OneAtATime()

    def folder(self, address: str, requests: Requests) -> Contents | None:
        """Return what is in a folder, or None if there is no such folder."""
        if address not in self._listed:
            parent, name = posixpath.split(address)
            if parent == address != "":
                return None
            if address and name not in (self.folder(parent, requests) or Contents()).folders:
                return None
            with self._one_at_a_time(None):
                if address not in self._listed:
                    self._list(address, requests)
        return self._listed[address]

    def _list(self, address: str, requests: Requests) -> None:
        if not address:
            # Anyone may list a gated dataset. A mirror may lack this call, and has checks of its
            # own when a file is read.
            with contextlib.suppress(NoSuchRoute):
                requests.call(f"{self._api}/auth-check")
        # The recursive listing is that of the folder in which the caller is walking about.
        top, self._last_asked = posixpath.commonpath([address, self._last_asked]), address
        listing = self._recursive.setdefault(top, self._started(top, is_recursive=True))
        listing.advance(requests)
        if listing.next_page:
            listing = self._started(address, is_recursive=False)
            while listing.next_page:
                listing.advance(requests)
        else:
            del self._recursive[top]
        self._listed |= {address: Contents()} | listing.found

    def _started(self, address: str, is_recursive: bool) -> _Listing:
        path = f"/{urllib.parse.quote(address, safe='')}" if address else ""
        query = f"recursive={str(is_recursive).lower()}&expand=false"
        return _Listing(f"{self._api}/tree/{self._commit}{path}?{query}", {})


_cached_tree, _lock = functools.lru_cache(_MAX_TREES)(CommitTree), threading.Lock()


def tree_of(api: str, commit: str) -> CommitTree:
    """Return this process's tree of a commit, so that a reload lists nothing again."""
    with _lock:
        return _cached_tree(api, commit)
