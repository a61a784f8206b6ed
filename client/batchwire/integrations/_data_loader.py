"""A Loader in the form in which Accelerate and the Transformers Trainer expect a DataLoader."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from batchwire._core import checks as check
from batchwire._datasets import Dataset
from batchwire._loader import Loader
from batchwire._stats import Stats
from batchwire.integrations._dealing import divided_shape, rank_of, undivided_shape


@dataclass(eq=False)
class _PassState:
    """What Accelerate's GradientState reads from the DataLoader that is being iterated."""

    end_of_dataloader: bool = False
    remainder: int = -1
    """How many of the last step's samples are not repeats. 0 or less means all."""


class DataLoader(torch.utils.data.DataLoader):
    """Made by `Accelerator.as_dataloader`. It has all the batches until it is prepared, and this
    process's share after. Its base class is only for the frameworks' `isinstance` checks."""

    def __init__(
        self,
        loader: Loader,
        accelerator: Any,
        *,
        shuffle: bool | None = None,
        drop_last: bool = False,
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        self._accelerator, self._finish = accelerator, finish
        self._batch_size = loader.batch_size
        self._rank = rank_of(loader, accelerator)
        world_size = self._rank[1]
        self._divided = divided_shape(loader, accelerator, world_size, drop_last)
        whole = undivided_shape(loader, accelerator, world_size)
        self._loader = loader._on(loader._job.variant(whole, (0, 1), shuffle=shuffle))
        self._is_prepared = False
        self._skipped = 0

    def _prepare(self, device: Any) -> DataLoader:
        if not self._is_prepared:
            self._loader.close()
            job = self._loader._job.variant(self._divided, self._rank, device)
            self._loader = self._loader._on(job)
            self._is_prepared = True
        return self

    def _without_first(self, batches: int) -> DataLoader:
        """Shares this one's cursor, so that this one goes on with the next epoch."""
        rest = copy.copy(self)
        rest._skipped += check.integer("num_batches", batches, 0)
        return rest

    @property
    def dataset(self) -> Dataset:
        return self._loader.dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        return self._divided.drop_last

    @property
    def total_batch_size(self) -> int:
        return self._divided.batch_size * self._rank[1]

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def sampler(self) -> Any:
        return self._loader.sampler

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":  # Accelerate's own functions would build another DataLoader
            raise AttributeError(
                "a batchwire DataLoader has no batch_sampler. Use the methods `prepare` and "
                "`skip_first_batches` of batchwire.integrations.accelerate.Accelerator."
            )
        raise AttributeError(f"a batchwire DataLoader has no attribute {name!r}")

    def __len__(self) -> int:
        return max(0, len(self._loader) - self._skipped)

    def __iter__(self) -> Iterator[Any]:
        if self._skipped:
            self._loader.skip(self._skipped)
        batches = self._followed_by_accelerate() if self._is_prepared else self._loader
        for batch in batches:
            yield self._finish(batch) if self._finish else batch

    def _followed_by_accelerate(self) -> Iterator[Any]:
        """One pass, whose last step is announced: gradients are synced, and repeats cut off."""
        loader, state = self._loader, _PassState()
        schedule = loader._job.schedule()
        before = loader._job.bookmark.current(schedule)
        self._accelerator.gradient_state._add_dataloader(state)
        try:
            for batch in loader:
                after = loader._job.bookmark.current(schedule)
                if before.epoch != after.epoch:  # that was the previous pass's cursor
                    before = schedule.epoch(after.epoch)
                if not schedule.steps_left(after):
                    state.end_of_dataloader = True
                    if not schedule.drop_last:
                        state.remainder = before.left % self.total_batch_size
                before = after
                yield batch
        finally:
            self._accelerator.gradient_state._remove_dataloader(state)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        self._loader.load_state_dict(state, strict)

    def stats(self) -> Stats:
        return self._loader.stats()

    def close(self) -> None:
        self._loader.close()
