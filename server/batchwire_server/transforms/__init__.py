"""What each description in `batchwire.transforms` does to arrays. Importing a family adds it."""

from batchwire_server.transforms import (
    caffe,
    colour,
    containers,
    custom,
    flow,
    geometry,
    speech,
    values,
    video,
    warps,
)
from batchwire_server.transforms.base import Stage, Step, plan_step

__all__ = [
    "Stage",
    "Step",
    "caffe",
    "colour",
    "containers",
    "custom",
    "flow",
    "geometry",
    "plan_step",
    "speech",
    "values",
    "video",
    "warps",
]
