"""Streams photos from a bucket with litData or MosaicML Streaming, each in its own format.

With the setting `write`, it writes one shard instead, and an index that lists many copies of it.
"""

import importlib
import itertools
import json
import os
import urllib.request
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import timing

SETTINGS = timing.settings()
AUGMENT = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
# Both limits are below the data's size. With 1 GB, litData's workers wait for a chunk for ever.
LITDATA_CACHE, STREAMING_CACHE = "8GB", "1gb"
library = importlib.import_module(SETTINGS["reader"])


def _write(folder: Path) -> None:
    # Photos are stored as bytes, so that torchvision can decode them. It is faster than Pillow.
    paths = sorted(Path(SETTINGS["photos"]).glob("*/*"))[: SETTINGS["count"]]
    rows = [{"image": path.read_bytes(), "label": number} for number, path in enumerate(paths)]
    if SETTINGS["reader"] == "streaming":
        columns = {"image": "bytes", "label": "int"}
        with library.MDSWriter(out=str(folder), columns=columns) as writer:
            for row in rows:
                writer.write(row)
    else:
        folder.mkdir()
        cache = importlib.import_module("litdata.streaming.cache").Cache(
            str(folder), chunk_size=len(rows)
        )
        for number, row in enumerate(rows):
            cache[number] = row
        cache.done()
        cache.merge()
    index, numbers = json.loads((folder / "index.json").read_text()), range(SETTINGS["shards"])
    if "shards" in index:
        (shard,) = index["shards"]
        index["shards"] = [
            shard | {"raw_data": shard["raw_data"] | {"basename": f"{n}.mds"}} for n in numbers
        ]
    else:
        (chunk,) = index["chunks"]
        index["chunks"] = [chunk | {"filename": f"{n}.bin"} for n in numbers]
    (folder / "index.json").write_text(json.dumps(index))


def _collate(samples: list[dict[str, Any]]) -> Any:
    files = (torch.frombuffer(each["image"], dtype=torch.uint8) for each in samples)
    return torch.stack([AUGMENT(decode_image(each, mode=ImageReadMode.RGB)) for each in files])


def _loader() -> Any:
    size, remote = SETTINGS["batch_size"], f"s3://{SETTINGS['bucket']}/{SETTINGS['reader']}"
    options = {"batch_size": size, "num_workers": SETTINGS["workers"], "collate_fn": _collate}
    if SETTINGS["reader"] == "litdata":
        # It has no setting for a store without TLS.
        downloader = importlib.import_module("litdata.streaming.downloader")
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        dataset = library.StreamingDataset(
            remote, cache_dir=SETTINGS["cache"], shuffle=True, max_cache_size=LITDATA_CACHE
        )
        return library.StreamingDataLoader(dataset, **options)
    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    importlib.import_module("streaming.base.util").clean_stale_shared_memory()
    # If it fetched the index itself, its forked workers would share that connection, and mix up
    # each other's bytes.
    index = f"{os.environ['S3_ENDPOINT_URL']}/{SETTINGS['bucket']}/streaming/index.json"
    urllib.request.urlretrieve(index, Path(SETTINGS["cache"], "index.json"))
    # Its default shuffle mixes more shards than the cache holds, so it gets batchwire's window.
    dataset = library.StreamingDataset(
        remote=remote,
        local=SETTINGS["cache"],
        shuffle=True,
        shuffle_block_size=2000,
        batch_size=size,
        cache_limit=STREAMING_CACHE,
    )
    return torch.utils.data.DataLoader(dataset, **options)


def batches() -> Iterator[Any]:
    """Yield batches without end."""
    if "write" in SETTINGS:
        _write(Path(SETTINGS["write"]))
        yield np.zeros(1)
        return
    warnings.filterwarnings("ignore")  # about more workers than cores, and read-only bytes
    torch.set_num_threads(1)
    yield from itertools.chain.from_iterable(itertools.repeat(_loader()))


if __name__ == "__main__":
    timing.serve(batches)
