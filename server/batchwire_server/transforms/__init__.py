"""The server's implementation of each transform that `batchwire.transforms` describes.

Start with `base.py`, which explains how to add a transform, and then `stage.py`. The subpackages
group the transforms by the type of data. `batchwire_server.pipeline` plans and runs them.

A module registers its transforms when it is imported, so every such module must be imported here.
"""

from batchwire_server.transforms import pad_sequences, random_choice, tokenize, views  # noqa: F401
from batchwire_server.transforms.audio import mel, perturbations, spectrogram, waveform  # noqa: F401
from batchwire_server.transforms.base import Step, Values, implementation_of, plan_step
from batchwire_server.transforms.custom import custom_step  # noqa: F401
from batchwire_server.transforms.image import (  # noqa: F401
    boxes,
    caffe_transform,
    colour,
    degradations,
    elastic,
    fixed_crops,
    geometry,
    value_conversion,
    warps,
)
from batchwire_server.transforms.policies import timm_policy, torchvision_policies  # noqa: F401
from batchwire_server.transforms.stage import Stage
from batchwire_server.transforms.video import clips, flow  # noqa: F401

__all__ = ["Stage", "Step", "Values", "implementation_of", "plan_step"]
