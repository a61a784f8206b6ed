"""Telling the names of classes from what else a column of labels may hold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from batchwire_server.sources.columns import INTEGER
from batchwire_server.sources.image_trees import is_image_name

Doubt = tuple[str, str]
"""A value, and why it may not be a class."""

_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"}
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_LEAST_CAPTION_WORDS = 4
_LEAST_IDS = 20


def is_fraction(cell: str) -> bool:
    return bool(_FRACTION.fullmatch(cell)) and not INTEGER.fullmatch(cell)


def spelt_twice(classes: Iterable[str], ignore_case: bool) -> tuple[str, str] | None:
    """Two names that differ only in how their accents are encoded, or else in letter case."""
    seen: dict[str, str] = {}
    for name in classes:
        key = unicodedata.normalize("NFC", name)
        if ignore_case and len(key) > 1:  # "a" and "A" are two letters to tell apart
            key = key.casefold()
        if (other := seen.setdefault(key, name)) != name:
            return other, name
    return None


def doubt_about(counts: Counter[str]) -> Doubt | None:
    """`counts` says how many rows hold each value."""
    words = [value for value in counts if not INTEGER.fullmatch(value)]
    if not words:
        return None
    for value in words:
        if value.lower() in _MISSING:
            return value, "marks a missing label"
        if is_image_name(value):
            return value, "names an image"
    if several := _several_labels(words, counts):
        return several, "looks like several labels, and a sample can have only one"
    if 2 * len(words) < len(counts) or 2 * sum(map(counts.__getitem__, words)) < counts.total():
        return words[0], "is not an integer, as most labels are"
    sentences = [value for value in words if len(value.split()) >= _LEAST_CAPTION_WORDS]
    if 2 * len(sentences) > len(counts) and 2 * len(counts) > counts.total():
        return sentences[0], "looks like a caption, and captions are not read"
    return None


def look_like_ids(counts: Counter[str]) -> bool:
    return len(counts) == counts.total() >= _LEAST_IDS


def _several_labels(words: list[str], counts: Counter[str]) -> str | None:
    """A name may have several words, so those must also be labels by themselves, or be numbers."""
    if listed := next((value for value in words if value[0] + value[-1] in ("[]", "{}")), None):
        return listed
    for separator in "|;, ":
        joined = {
            value: [part.strip() for part in value.split(separator) if part.strip()]
            for value in words
            if separator in value
        }
        uses = Counter(part for parts in joined.values() for part in set(parts))
        orders = Counter(frozenset(parts) for parts in joined.values())
        suspects = [
            value
            for value, parts in joined.items()
            if all(part in counts or INTEGER.fullmatch(part) for part in parts)
            or orders[frozenset(parts)] > 1
            or (separator != " " and any(part in counts or uses[part] > 1 for part in parts))
        ]
        if suspects and 2 * len(suspects) >= len(joined):
            return suspects[0]
    return None
