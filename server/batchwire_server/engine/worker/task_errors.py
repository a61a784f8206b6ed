"""Conversion of an exception in a task into the failure that the trainer receives.

This also decides the failure's patience: for how many seconds the scheduler retries the task first.
"""

import bdb
import errno

from batchwire_server.engine.worker.batch_writer import UnequalShapes
from batchwire_server.engine.worker.task_samples import TaskSamples
from batchwire_server.errors import BadSample, NoRoom, SetupError, chain_of
from batchwire_server.pipeline.apply_steps import StepCrashed
from batchwire_server.runtime.failures import Failed, Fault, failed
from batchwire_server.runtime.user_code.registry import UserError
from batchwire_server.storage.base import FileChanged, FileTouched
from batchwire_server.storage.buckets.bucket_errors import Outage
from batchwire_server.transforms.base import ShapeError

# These say how long a failed read is retried. A missing file is less likely to come back.
_FAULT_SECONDS, _MISSING_SECONDS, _UNKNOWN_SECONDS = 60, 4, 10
_BUGS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError),
    *(NotImplementedError, RecursionError, SystemExit, TypeError, ValueError),
)


def _patience_with(error: BaseException | None) -> float:
    """Return for how many seconds to retry after user code has raised this error.

    User code may read through a library that has its own exception types for an outage. So an
    unknown type is retried for a short while, and only an evident bug is not retried at all.
    """
    causes = chain_of(error)
    if any(isinstance(cause, ConnectionError | TimeoutError) for cause in causes):
        return _FAULT_SECONDS
    if not causes or isinstance(causes[0], bdb.BdbQuit):
        return 0
    if type(causes[0]).__module__ == "builtins" and isinstance(causes[0], _BUGS):
        return 0
    return _UNKNOWN_SECONDS


def failure_of(error: Exception, where: str) -> Failed:
    """Classify an exception. The failure's message begins with `where`."""
    message = f"{where}: {error}"
    if isinstance(error, UserError):
        patience = _patience_with(error.__cause__)
        return failed(Fault.CODE, message, error.__cause__)._replace(patience=patience)
    if isinstance(error, StepCrashed):
        return failed(Fault.CODE, message, error.__cause__)
    if isinstance(error, FileTouched):
        return failed(Fault.TOUCHED, message)
    if isinstance(error, FileChanged):
        return failed(Fault.CHANGED, message)
    if isinstance(error, Outage):
        return failed(Fault.STORAGE, message)._replace(patience=error.patience)
    if isinstance(error, OSError):
        is_missing = error.errno in (errno.ENOENT, errno.EACCES, None)
        patience = _MISSING_SECONDS if is_missing else _FAULT_SECONDS
        return failed(Fault.STORAGE, message)._replace(patience=patience)
    if isinstance(error, NoRoom):  # Another job may release its blocks, or the disk get room.
        return failed(Fault.STORAGE, message)._replace(patience=_FAULT_SECONDS)
    if isinstance(error, BadSample | ShapeError | SetupError):  # A SetupError is a bad block's.
        return failed(Fault.BAD_SAMPLE, message)
    return failed(Fault.CODE, f"{where}: {type(error).__name__}: {error}", error)


def failure_at(error: Exception, label: str, samples: TaskSamples, row: int) -> Failed:
    """Classify an exception that was raised for one row, and name that row's sample."""
    key = samples.key(row)
    if isinstance(error, UnequalShapes):
        return failed(Fault.UNEQUAL_SHAPES, f"{label}: {error.explain(samples.key(0), key)}")
    return failure_of(error, f"{label}: {key}")._replace(key=key)


def too_many_bad(example: Failed) -> Failed:
    """Return the failure for a dataset that has too many bad samples to replace them."""
    return failed(
        Fault.BAD_SAMPLE,
        f"most samples are bad, so none is replaced. One of them: {example.message}",
    )
