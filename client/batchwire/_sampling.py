"""The Loader's arguments that decide which samples come, and how often."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwire._core import checks as check
from batchwire._core.errors import RequestError
from batchwire._core.limits import MAX_REPEATS
from batchwire._core.text import unknown_name
from batchwire._datasets import Dataset, Description
from batchwire.v1 import batchwire_pb2 as pb


class Sampling:
    def __init__(
        self, limit: Any, subset: Any, subset_by: Any, subset_seed: Any, weights: Any, repeats: Any
    ) -> None:
        self._limit = None if limit is None else check.integer("limit", limit, 1, 2**63)
        self._subset = None
        if subset is not None:
            shares = (0, *check.items("subset", subset, [1, 2]))[-2:]
            self._subset = [check.number("subset", share, 0, 1) for share in shares]
            if subset_by is None:
                raise ValueError(
                    'subset needs subset_by. "key" picks by each sample\'s name, so that none '
                    'moves between subsets as data is added. "position" gives exact counts, but '
                    "deals all samples anew when their number changes; use it to go on with a "
                    "run, or to evaluate a model, from batchwire 0.1.0."
                )
            check.choice("subset_by", subset_by, ["key", "position"])
        self._by_key = subset is not None and subset_by == "key"
        self._subset_seed = check.integer("subset_seed", subset_seed, 0, 2**64 - 1)
        self._repeats = check.integer("repeats", repeats, 1, MAX_REPEATS)
        self._weights: Any = weights
        if isinstance(weights, str):
            check.choice("weights", weights, ["balanced"])
        elif isinstance(weights, Mapping):
            self._weights = {
                key: check.number("weights", value, 0) for key, value in weights.items()
            }
        elif weights is not None:
            self._weights = np.array(weights, "<f4")
            if (
                self._weights.ndim != 1
                or not ((self._weights >= 0) & np.isfinite(self._weights)).all()
            ):
                raise check.wrong("weights", "one finite number of at least 0 per sample", weights)

    def _subset_range(self, samples: int) -> range:
        samples = min(samples, self._limit or samples)
        return range(*(round(share * samples) for share in self._subset or (0, 1)))

    def _key_subset(self) -> pb.KeySubset | None:
        if not (self._by_key and self._subset):
            return None
        return pb.KeySubset(low=self._subset[0], high=self._subset[1], seed=self._subset_seed)

    def to_request(self) -> pb.DescribeDatasetRequest:
        return pb.DescribeDatasetRequest(limit=self._limit, subset=self._key_subset())

    def count(self, whole: Description) -> int:
        """How many of a split's samples are used."""
        samples = len(whole.dataset)
        if self._by_key and not whole.dataset.content_digest:
            raise RequestError('subset_by="key" needs a newer server')
        if not (
            count := whole.subset_samples if self._by_key else len(self._subset_range(samples))
        ):
            raise RequestError(f"subset {self._subset} of {samples:,} samples is empty")
        return count

    def to_wire(self, whole: Dataset) -> pb.Job:
        job = pb.Job(limit=self._limit, repeats=self._repeats, key_subset=self._key_subset())
        if self._subset and not self._by_key:
            chosen = self._subset_range(whole.samples)
            job.subset.CopyFrom(
                pb.Subset(start=chosen.start, count=len(chosen), seed=self._subset_seed)
            )
        if isinstance(self._weights, str):
            job.weights.balanced = True
        elif isinstance(self._weights, dict):
            for key, weight in self._weights.items():
                if isinstance(key, str) and key not in whole.classes:
                    raise RequestError(f"weights: {unknown_name('class', key, whole.classes)}")
                job.weights.by_label[whole.classes.index(key) if isinstance(key, str) else key] = (
                    weight
                )
        elif self._weights is not None:
            job.weights.sample_count = len(self._weights)
            job.weights.by_sample = self._weights.tobytes()
        return job

    def identity(self) -> dict[str, Any] | None:
        """What a checkpoint must agree on, beyond the number of samples."""
        weights = self._weights
        if isinstance(weights, dict):
            weights = {str(key): value for key, value in weights.items()}
        elif isinstance(weights, np.ndarray):
            weights = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
        subset = self._subset and [*self._subset, self._subset_seed]
        given = {
            "subset": subset,
            "subset_by": self._by_key and "key",
            "weights": weights,
            "repeats": self._repeats > 1 and self._repeats,
        }
        return {name: value for name, value in given.items() if value} or None
