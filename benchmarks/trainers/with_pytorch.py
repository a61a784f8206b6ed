import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import timing


def decode(path: str) -> Any:
    return decode_image(path, mode=ImageReadMode.RGB)


def photo_dataset(path: str, floats: bool = False) -> Any:
    steps = [v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()]
    if floats:
        normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True)
        steps += [v2.ToDtype(torch.float32, scale=True), normalize]
    return ImageFolder(path, v2.Compose(steps), loader=decode)


class SmallImages:
    def __init__(self, path: str) -> None:
        self._records = torch.from_numpy(np.fromfile(path, np.uint8).reshape(-1, 3073))
        self._steps = v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        record = self._records[index]
        return self._steps(record[1:].view(3, 32, 32)), int(record[0])


def batches() -> Iterator[Any]:
    settings = timing.settings()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    torch.set_num_threads(1)
    path = settings["path"]
    loader = torch.utils.data.DataLoader(
        SmallImages(path) if path.endswith(".bin") else photo_dataset(path, "floats" in settings),
        batch_size=settings["batch_size"],
        shuffle=True,
        drop_last=True,
        num_workers=settings["workers"],
        persistent_workers=True,
    )
    while True:
        for images, _ in loader:
            yield images


if __name__ == "__main__":
    timing.serve(batches)
