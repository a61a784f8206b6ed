"""What a dataset is called if only its path is given."""

import re
from pathlib import Path


def name_from(text: str) -> str:
    """photos for /data/photos, and shard for shard-{00..99}.tar.gz."""
    last = text.rstrip("/").rpartition("/")[2].removesuffix(".gz")
    plain = re.sub(r"[-_.]?\{\d+\.\.\d+\}", "", last)
    return (
        Path(f"data{plain}" if plain != last and plain[:1] in ("", ".") else plain).stem or "data"
    )
