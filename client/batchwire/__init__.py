"""Stream finished batches from a batchwire server."""

from batchwire import transforms
from batchwire._core.errors import (
    AccessError,
    DataError,
    Error,
    RequestError,
    ResumeError,
    UnavailableError,
)
from batchwire._core.fields import Field
from batchwire._datasets import Dataset, DatasetSummary, datasets
from batchwire._loader import Loader
from batchwire._stats import Stats

__all__ = [
    "AccessError",
    "DataError",
    "Dataset",
    "DatasetSummary",
    "Error",
    "Field",
    "Loader",
    "RequestError",
    "ResumeError",
    "Stats",
    "UnavailableError",
    "datasets",
    "transforms",
]
