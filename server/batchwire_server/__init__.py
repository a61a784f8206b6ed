"""The batchwire server. This imports no numeric library, so thread limits can be set first."""

from batchwire_server.core.user_code import collate, transform
from batchwire_server.errors import BadSample

__all__ = ["BadSample", "collate", "transform"]
