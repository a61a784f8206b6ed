from collections.abc import Iterator
from typing import Any

import batchwire
import timing
from batchwire.transforms._parsing import parse_pipeline


def batches() -> Iterator[Any]:
    settings = timing.settings()
    loader = batchwire.Loader(
        settings["url"],
        settings["dataset"],
        batch_size=settings["batch_size"],
        transforms=parse_pipeline(
            settings.get("pipeline", "RandomResizedCrop(224), RandomHorizontalFlip()")
        ),
    )
    for batch in loader.forever():
        yield batch["image"]


if __name__ == "__main__":
    timing.report(batches)
