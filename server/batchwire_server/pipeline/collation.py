"""The whole-batch stage: joining samples of different lengths."""

from typing import Any

import numpy as np

from batchwire._core.fields import Schema

COLLATED_KINDS = ("padded", "flat", "share", "collated")
"""Zero-padded along the last axis; joined end to end; a length as a share of the longest; given."""


def collate(
    columns: dict[str, list[Any]], schema: Schema, ragged: frozenset[str]
) -> dict[str, Any]:
    """The fields that need it as arrays; the others are left as lists of samples."""
    batch: dict[str, Any] = dict(columns)
    for name, samples in columns.items():
        kind = "plain" if name in ragged else schema[name].kind
        if kind in ("flat", "collated"):
            batch[name] = np.concatenate(samples)
        elif kind == "share":
            batch[name] = np.array(samples) / max(samples)
        elif kind == "padded":
            longest = max(sample.shape[-1] for sample in samples)
            batch[name] = np.zeros(
                (len(samples), *samples[0].shape[:-1], longest), samples[0].dtype
            )
            for row, sample in zip(batch[name], samples, strict=True):
                row[..., : sample.shape[-1]] = sample
    return batch
