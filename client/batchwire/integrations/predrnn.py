"""A drop-in for the input handles of PredRNN's data providers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._loader import Loader


class InputHandle:
    """Full batches of clips as float32 from 0 to 1, shaped (batch, time, height, width, channels).

    BAIR's actions follow the colours as further channels. Each `begin(do_shuffle=True)` starts the
    next epoch, in an order that `seed` decides.

    Args:
        url: As for a `Loader`.
        dataset: Likewise.
        split: Likewise.
        batch_size: PredRNN's `minibatch_size`.
        **arguments: Any others of a `Loader`, such as `options` and `seed`.
    """

    def __init__(
        self,
        url: str | None = None,
        dataset: str | None = None,
        split: str | None = None,
        *,
        batch_size: int,
        **arguments: Any,
    ) -> None:
        self.minibatch_size = batch_size
        arguments |= {"batch_size": batch_size, "drop_last": True}
        fields = Loader(url, dataset, split, **arguments).dataset.fields
        steps: list[T.Transform] = [T.ToFloat()] if fields["frames"].dtype == "uint8" else []
        steps += [T.InjectAction()] if "action" in fields else []
        arguments["transforms"] = [*arguments.get("transforms", ()), *steps]
        self._loaders = {
            shuffle: Loader(url, dataset, split, **{"shard": True, **arguments, "shuffle": shuffle})
            for shuffle in (True, False)
        }
        self._batches: Iterator[Any] = iter(())
        self._current: Any = None
        self._epochs = 0

    def total(self) -> int:
        """The number of clips."""
        return len(self._loaders[False].dataset)

    def begin(self, do_shuffle: bool = True) -> None:
        """Go to the first batch of a pass."""
        self._loaders[not do_shuffle].close()
        loader = self._loaders[bool(do_shuffle)]
        loader.set_epoch(self._epochs if do_shuffle else 0)
        if do_shuffle:
            self._epochs += 1
        self._batches = iter(loader)
        self.next()

    def next(self) -> None:
        """Go to the next batch."""
        self._current = next(self._batches, None)

    def no_batch_left(self) -> bool:
        return self._current is None

    def get_batch(self) -> NDArray[np.float32]:
        """The current batch, the same until `next`."""
        if self._current is None:
            raise IndexError("there is no batch left; call begin()")
        return np.array(self._current["frames"], np.float32)
