"""Parses URLs of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import re
import urllib.parse
from typing import NamedTuple

_FORM = "hf://datasets/OWNER/NAME[@REVISION][/PATH]"
# Only the Hub's own references may have plain slashes. Any other slash starts the path.
_DATASET = re.compile(
    r"datasets/(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+))?"
    r"(?:/+(.*))?",
    re.ASCII | re.DOTALL,
)
_NAMES = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?=$|[/@])", re.ASCII)
_OTHER_KINDS = {"buckets": "a storage bucket", "models": "a model", "spaces": "a Space"}


class HubUrl(NamedTuple):
    """The parts of a URL. `repository` is OWNER/NAME."""

    repository: str
    revision: str
    path: str


def parse(text: str) -> HubUrl:
    """Parse what follows "hf://", or raise ValueError."""
    if found := _DATASET.fullmatch(text):
        return HubUrl(found[1], urllib.parse.unquote(found[2] or "main"), found[3] or "")
    kind, _, rest = text.partition("/")
    # Only plain names are quoted, because a mistyped URL may hold a token.
    names = _NAMES.match(text)
    if kind == "datasets" or not rest or not names or not names[1]:
        raise ValueError(f"a URL on the Hugging Face Hub must have the form {_FORM}")
    if kind in _OTHER_KINDS:
        raise ValueError(
            f"hf://{names[0]} names {_OTHER_KINDS[kind]}, and only dataset repositories can be "
            f"read. The form is {_FORM}"
        )
    raise ValueError(
        f"hf://{names[0]} names a model, and only dataset repositories can be read. For the "
        f"dataset of that name, write hf://datasets/{names[0]}"
    )
