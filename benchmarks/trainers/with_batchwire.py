"""Reads batches from batchwire, with the dataset and pipeline that the settings name."""

import inspect
from collections.abc import Iterator
from typing import Any

import batchwire
import timing
from batchwire.transforms._parser import parse_pipeline


def _transport(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the argument `transport`. An earlier release may lack it, and then has only gRPC."""
    is_known = "transport" in inspect.signature(batchwire.Loader).parameters
    if "transport" not in settings or (settings.get("is_earlier") and not is_known):
        return {}
    return {"transport": settings["transport"]}


def batches() -> Iterator[Any]:
    """Yield the fields of each batch, endlessly."""
    settings = timing.settings()
    pipeline = settings.get("pipeline", "RandomResizedCrop(224), RandomHorizontalFlip()")
    by_blocks: dict[str, Any] = {}
    if "window" in settings:
        by_blocks = {"shuffle": "blocks", "shuffle_window": settings["window"]}
    loader = batchwire.Loader(
        settings["url"],
        settings["dataset"],
        batch_size=settings["batch_size"],
        transforms=parse_pipeline(pipeline),
        options=settings.get("options"),
        fields=settings.get("fields"),
        seed=settings.get("seed", 0),
        drop_last=True,
        ragged=settings.get("ragged", ()),
        as_tuple=True,
        **_transport(settings),
        **by_blocks,
    )
    yield from loader.forever()


if __name__ == "__main__":
    timing.serve(batches)
