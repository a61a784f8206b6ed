"""Derives a dataset's name from its path, for when no configuration names it."""

import os
import re
from pathlib import Path

START_FILE = "start.toml"
"""The name of the configuration file that `start` writes for its server."""


def _is_glob(text: str) -> bool:
    if "://" in text:
        return "*" in text or "?" in text
    return bool(re.search(r"[*?]|\[.+\]", text)) and not os.path.lexists(text)


def name_from(text: str) -> str:
    """Return the dataset name for a path, glob or URL.

    For example, /data/photos and /data/photos/*.tar give "photos", and shard-{00..99}.tar.gz gives
    "shard". A URL on the Hugging Face Hub gives the repository's name.
    """
    if on_hub := re.match(r"(?i:hf)://datasets/[^/]+/([^/@]+)", text):
        return on_hub[1]
    text = text.rstrip("/")
    while "{" not in text and _is_glob(text):
        text = text.rpartition("/")[0]
    last = text.rpartition("/")[2].removesuffix(".gz")
    plain = re.sub(r"[-_.]?\{\d+\.\.\d+\}", "", last)
    return (
        Path(f"data{plain}" if plain != last and plain[:1] in ("", ".") else plain).stem or "data"
    )
