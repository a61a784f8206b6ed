"""What each description in `batchwire.transforms` does to arrays. Importing a family adds it."""

from batchwire_server.transforms import geometry, values
from batchwire_server.transforms.base import Stage, Step, plan_step

__all__ = ["Stage", "Step", "geometry", "plan_step", "values"]
