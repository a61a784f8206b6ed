"""The form in which batches reach the trainer. torch is imported only when it is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from batchwire._core.codec import Batch

Finish = Callable[[Batch], Batch]


def _each_array(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return value if isinstance(value, str) else change(value)

    return {name: changed(value) for name, value in batch.items()}


class Output:
    """NumPy arrays."""

    def prepare(self, batch: Batch, finish: Finish) -> tuple[Batch, Any]:
        """On the reader thread. Gives the batch, and for a GPU the event that it is copied."""
        return finish(batch), None

    def hand_over(self, batch: Batch, copied: Any) -> Batch:
        """On the trainer's thread."""
        return batch


class TorchOutput(Output):
    def __init__(self, device: Any) -> None:
        try:
            self._torch = torch = importlib.import_module("torch")
        except ImportError:
            raise ImportError('output="torch" and device need PyTorch: pip install torch') from None
        self._device = torch.device("cpu" if device is None else device)
        self._stream = None
        if self._device.type == "cuda":
            if not torch.cuda.is_available():
                raise ValueError(f"device is {device!r}, but PyTorch sees no CUDA device")
            if self._device.index is None:  # the trainer's current one, not the reader thread's
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self._device)
        elif self._device.type != "cpu":  # likewise
            self._device = torch.empty(0, device=self._device).device

    def prepare(self, batch: Batch, finish: Finish) -> tuple[Batch, Any]:
        torch, device = self._torch, self._device
        if device.type == "cpu":
            return _each_array(finish(batch), torch.from_numpy), None
        if self._stream is None:
            tensors = _each_array(finish(batch), lambda array: torch.from_numpy(array).to(device))
            return tensors, None
        # A new thread's device is 0. Leaving the block below would go back to it, and so open a
        # context on another rank's GPU.
        torch.cuda.set_device(device)
        with torch.cuda.stream(self._stream):
            pinned = _each_array(batch, lambda array: torch.from_numpy(array).pin_memory())
            batch = finish(_each_array(pinned, lambda tensor: tensor.to(device, non_blocking=True)))
            return batch, self._stream.record_event()

    def hand_over(self, batch: Batch, copied: Any) -> Batch:
        if copied is not None:
            trainers = self._torch.cuda.current_stream(self._device)
            trainers.wait_event(copied)
            # Or the side stream could reuse a tensor's memory while the trainer's still reads it.
            _each_array(batch, lambda tensor: tensor.record_stream(trainers))
        return batch
