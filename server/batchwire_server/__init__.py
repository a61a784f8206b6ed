"""The batchwire server. This imports no numeric library, so thread limits can be set first."""

from batchwire_server.errors import BadSample
from batchwire_server.user_code import collate, transform

__all__ = ["BadSample", "collate", "transform"]
