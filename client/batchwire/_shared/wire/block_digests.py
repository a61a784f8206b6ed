"""The mark that tells the digests of a split's blocks from those of its full index.

A sharded split can be opened in both ways, and has a fingerprint and a content digest for each. The
mark lets a server tell which of the two a checkpoint needs, without opening either.
"""

_MARK = "blocks-"


def of_blocks(digest: str) -> str:
    """Mark a digest as one of a split that was opened by blocks."""
    return _MARK + digest


def is_of_blocks(digest: str) -> bool:
    """Return whether a digest has the mark."""
    return digest.startswith(_MARK)
