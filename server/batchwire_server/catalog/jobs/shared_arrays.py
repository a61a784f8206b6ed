"""Arrays in shared memory that every worker needs for a job, such as its weights."""

import uuid
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.runtime.setup_tasks import OneAtATime

# The latest arrays are kept even if nothing holds them. A job asks for its length before it opens
# a stream, and the array should not have to be computed twice.
_KEPT_UNUSED = 2


class SharedArray:
    """An array in shared memory, which is freed once no stream holds this object any more."""

    def __init__(self, objects: SharedObjects, values: NDArray[Any]) -> None:
        self.handle = objects.put(values)
        self.values: NDArray[Any] = objects.get(self.handle)
        self.id = uuid.uuid4().hex
        """The key for caching what is derived from the values.

        A task that outlives its stream reads zeros here, so a later equal array needs another key.
        """
        weakref.finalize(self, objects.remove, self.handle).atexit = False


class SharedArrays:
    """A cache of shared arrays, so that all ranks and equal jobs use one copy."""

    def __init__(self, objects: SharedObjects) -> None:
        self._objects = objects
        self._arrays: weakref.WeakValueDictionary[str, SharedArray] = weakref.WeakValueDictionary()
        self._recent: deque[SharedArray] = deque(maxlen=_KEPT_UNUSED)
        self._one_at_a_time = OneAtATime()

    def get(self, key: str, compute: Callable[[], NDArray[Any]]) -> SharedArray:
        """Return the array for a cache key. Only the first of several callers computes it."""
        with self._one_at_a_time(key):
            if (array := self._arrays.get(key)) is None:
                array = self._arrays[key] = SharedArray(self._objects, compute())
                self._recent.append(array)
            return array
