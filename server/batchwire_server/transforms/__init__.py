"""What each description in `batchwire.transforms` does to arrays. Importing a family adds it."""

from batchwire_server.transforms import (
    audio,
    boxes,
    caffe,
    colour,
    containers,
    custom,
    flow,
    geometry,
    mel,
    policies,
    sequences,
    speech,
    timm_policy,
    values,
    video,
    views,
    warps,
)
from batchwire_server.transforms.base import Step, Values, implementation_of, plan_step
from batchwire_server.transforms.stage import Stage

__all__ = [
    "Stage",
    "Step",
    "Values",
    "audio",
    "boxes",
    "caffe",
    "colour",
    "containers",
    "custom",
    "flow",
    "geometry",
    "implementation_of",
    "mel",
    "plan_step",
    "policies",
    "sequences",
    "speech",
    "timm_policy",
    "values",
    "video",
    "views",
    "warps",
]
