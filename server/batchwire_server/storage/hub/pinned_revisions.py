"""Resolves each branch or tag in a dataset's configuration to a commit, once."""

import re
import urllib.parse
from dataclasses import replace
from typing import Annotated

import msgspec

from batchwire_server.storage.buckets.bucket_settings import hub_endpoint
from batchwire_server.storage.hub.hub_repository import HubRepository
from batchwire_server.storage.hub.hub_requests import Requests

_COMMIT = "^[0-9a-f]{40}$"


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=_COMMIT)]


class PinnedRevisions:
    """The commits of one configuration, so that all its URLs see a repository in the same state."""

    def __init__(self, earlier: "PinnedRevisions | None" = None) -> None:
        """`earlier` belongs to the configuration from which discovery or a snapshot derives one."""
        self._earlier: dict[tuple[str, str], HubRepository] = earlier._pinned if earlier else {}
        self._pinned: dict[tuple[str, str], HubRepository] = dict(self._earlier)

    def pin(self, repository: str, revision: str) -> HubRepository:
        """Return a repository at the commit that a revision stands for.

        Raises ValueError if HF_ENDPOINT is malformed.
        """
        if (repository, revision) not in self._pinned:
            found = HubRepository(hub_endpoint(), repository, "", revision)
            if re.match(_COMMIT, revision):
                found = replace(found, commit=revision)
                self._follow(found)
            else:
                found = _resolved(found)
            self._pinned[repository, revision] = found
        return self._pinned[repository, revision]

    def _follow(self, pinned: HubRepository) -> None:
        """Move the earlier configuration's only revision of a repository to this commit.

        A snapshot's paths name its commit, but keys such as `root_folder` are parsed as the user
        wrote them. They must lead to the same commit.
        """
        keys = [key for key in self._earlier if key[0] == pinned.repository]
        if len(keys) == 1:
            self._pinned[keys[0]] = replace(pinned, revision=keys[0][1])


def _resolved(unpinned: HubRepository) -> HubRepository:
    # Without `expand`, the answer would name all of the repository's files.
    url = f"{unpinned.api}/revision/{urllib.parse.quote(unpinned.revision, safe='')}?expand=sha"
    try:
        answer, _ = Requests(unpinned.endpoint, unpinned.shown("")).json(url, _Revision)
    except OSError as error:
        return replace(unpinned, fault=(error.errno, error.strerror))
    return replace(unpinned, commit=answer.sha)
