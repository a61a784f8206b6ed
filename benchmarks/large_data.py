"""Measures shuffle="blocks" on shards in a stand-in for S3, with 30 ms for each request.

start     the first batch, a restart and a resume, on 40,000 shards of 10,000 samples
rate      photo shards with nothing kept, beside a DataLoader, litData and MosaicML Streaming
"""

import contextlib
import functools
import io
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import batchwire
import buckets
import generated_store
import object_store
import rig
import text
from batchwire import transforms as T
from generated_store import BUCKET, Store

DELAY = 0.03
SHARDS, SAMPLES = 40_000, 10_000
RATE_SHARDS, RATE_PHOTOS, RATE_WINDOW, BATCH_SIZE = 400, 250, 2000, 64


def _small_photo(folder: Path, side: int, quality: int) -> bytes:
    packed = io.BytesIO()
    Image.open(min(folder.glob("*/*"))).convert("RGB").resize((side, side)).save(
        packed, "JPEG", quality=quality
    )
    return packed.getvalue()


def _shards(scratch: Path, photos: list[bytes], samples: int, count: int) -> dict[str, Path]:
    """Return the objects of `count` equal shards, each with img2dataset's file of its count."""
    shard, stats = scratch / "shard.tar", scratch / "stats.json"
    shard.write_bytes(buckets.tar_of(zip(range(samples), itertools.cycle(photos))))
    stats.write_text(json.dumps({"count": samples, "successes": samples}))
    names = (("{:05}.tar", shard), ("{:05}_stats.json", stats))
    return {f"shards/{name.format(n)}": path for n in range(count) for name, path in names}


def _server(store: Store, state: Path, *options: object) -> Any:
    variables = object_store.variables_for(store.endpoint)
    return rig.server(f"s3://{BUCKET}/shards", "--state", state, *options, variables=variables)


def _first_batch(
    store: Store, state: Path, saved: Any, size: str
) -> tuple[float, float, float, Any]:
    """Return the seconds until ready and until a batch, the peak megabytes, and a checkpoint."""
    began = time.perf_counter()
    with _server(store, state, "--state-size", size) as server:
        ready, steps = time.perf_counter() - began, [T.RandomResizedCrop(32)]
        memory = functools.partial(rig.megabytes, server.process)

        with (
            rig.sampled(memory, 0.5) as megabytes,
            batchwire.Loader(
                server.url, batch_size=256, transforms=steps, shuffle="blocks"
            ) as loader,
        ):
            if saved:
                loader.load_state_dict(saved)
            next(iter(loader))
            first, saved = time.perf_counter() - began, loader.state_dict()
            peak = max(rig.peak_megabytes(server.process), memory(), *megabytes)
        return ready, first, peak, saved


def start(arguments: Any, scratch: Path, targets: rig.Targets) -> None:
    """Time a first start, a restart with a resume, and a resume whose blocks must be fetched."""
    for name, side, quality in (("small samples", 72, 75), ("photos", 256, 95)):
        photo, state = _small_photo(arguments.photos, side, quality), scratch / name
        objects = _shards(scratch, [photo], SAMPLES, SHARDS)
        terabytes = SHARDS * objects["shards/00000.tar"].stat().st_size / 1e12
        print(f"{name}: {len(photo):,} bytes each, and {terabytes:.1f} TB in all", flush=True)
        with generated_store.store(objects, DELAY) as store:
            saved, times = dict[str, Any](), {}
            for turn in ("first start", "restart and resume", "restart and resume, no blocks kept"):
                if "no blocks" in turn:
                    saved["consumed"] = SHARDS * SAMPLES // 2 + 1234 * 256
                requests, sent = store.requests, store.sent_bytes
                ready, first, peak, saved = _first_batch(store, state, saved, arguments.state_size)
                times[turn] = first, peak
                print(
                    f"  {turn}: ready in {ready:.1f} s, a batch in {first:.1f} s, {peak:,.0f} MB; "
                    f"{store.requests - requests:,} requests for "
                    f"{(store.sent_bytes - sent) / 1e9:.2f} GB",
                    flush=True,
                )
        if name == "small samples":
            (first, peak), *resumed = times.values()
            targets.check("the first batch within 60 s and 2 GB", first <= 60 and peak <= 2000)
            targets.check("a restart and a resume within 15 s", max(resumed)[0] <= 15)


def _peer_objects(reader: str, python: Path, scratch: Path, photos: Path) -> dict[str, Path]:
    """Have a peer write one shard in its own format, and return the objects of many such."""
    settings: dict[str, Any] = {
        "reader": reader,
        "photos": photos,
        "count": RATE_PHOTOS,
        "shards": RATE_SHARDS,
    }
    with rig.Trainer(python, "with_remote_shards.py", write=scratch / reader, **settings):
        index = scratch / reader / "index.json"
        template = max((scratch / reader).iterdir(), key=lambda each: each.stat().st_size)
        return {f"{reader}/index.json": index} | {
            f"{reader}/{number}{template.suffix}": template for number in range(RATE_SHARDS)
        }


@contextlib.contextmanager
def _replicas(store: Store, scratch: Path, count: int) -> Iterator[str]:
    """Start servers that keep nothing and share nothing, and yield their URL."""
    options = "--no-keep-fetched", "--cache", 0, "--state-size", "1G"
    with contextlib.ExitStack() as stack:
        states = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(count))
        yield ",".join(stack.enter_context(_server(store, each, *options)).url for each in states)


@contextlib.contextmanager
def _ours(store: Store, scratch: Path, replicas: int) -> Iterator[rig.Trainer]:
    job: dict[str, Any] = {"dataset": "shards", "batch_size": BATCH_SIZE, "window": RATE_WINDOW}
    with (
        _replicas(store, scratch, replicas) as url,
        rig.Trainer(sys.executable, "with_batchwire.py", url=url, **job) as trainer,
    ):
        yield trainer


def _fetched_in_a_pass(store: Store, scratch: Path, replicas: int) -> int:
    """Return the bytes that servers fetch from their start to the end of one pass."""
    before, steps = store.sent_bytes, [T.RandomResizedCrop(224)]
    with (
        _replicas(store, scratch, replicas) as url,
        batchwire.Loader(
            url,
            batch_size=BATCH_SIZE,
            transforms=steps,
            shuffle="blocks",
            shuffle_window=RATE_WINDOW,
        ) as loader,
    ):
        assert sum(len(batch["label"]) for batch in loader) == RATE_SHARDS * RATE_PHOTOS
    return store.sent_bytes - before


def rate(arguments: Any, scratch: Path, targets: rig.Targets) -> None:
    """Compare the sides' rates, and count the bytes that a pass fetches."""
    paths = sorted(arguments.photos.glob("*/*"))[:RATE_PHOTOS]
    objects = _shards(scratch, [each.read_bytes() for each in paths], RATE_PHOTOS, RATE_SHARDS)
    stored = RATE_SHARDS * objects["shards/00000.tar"].stat().st_size
    (scratch / "keys").write_text("\n".join(key for key in objects if key.endswith(".tar")))
    pythons = {name: rig.environment(name, *each) for name, each in text.PEERS.items()}
    for name, python in pythons.items():
        objects |= _peer_objects(name, python, scratch, arguments.photos)
    with generated_store.store(objects, DELAY) as store, contextlib.ExitStack() as stack:
        variables = rig.PEER_VARIABLES | object_store.variables_for(store.endpoint)

        def peer(name: str, workers: int) -> rig.Trainer:
            settings: dict[str, Any] = {
                "batch_size": BATCH_SIZE,
                "workers": workers,
                "bucket": BUCKET,
            }
            if name == "DataLoader":
                python, script = (
                    arguments.python or rig.frameworks_python(),
                    "with_pytorch_bucket.py",
                )
            else:
                python, script = pythons[name], "with_remote_shards.py"
            settings |= {
                "keys": scratch / "keys",
                "reader": name,
                "cache": tempfile.mkdtemp(dir=scratch),
            }
            return rig.Trainer(python, script, variables, suspends=True, **settings)

        def rate_with(name: str, workers: int) -> float:
            with peer(name, workers) as trainer:
                return trainer.rate(arguments.seconds)

        sides = {}
        for name in ("DataLoader", *pythons):
            workers = max((2, 3, 4), key=functools.partial(rate_with, name))
            sides[f"{name} with {workers} workers"] = stack.enter_context(peer(name, workers))
        sides["batchwire"] = stack.enter_context(_ours(store, scratch, 1))
        sides["batchwire, two replicas"] = stack.enter_context(_ours(store, scratch, 2))
        timed = {name: functools.partial(e.rate, arguments.seconds) for name, e in sides.items()}
        rates = rig.alternate(timed, arguments.runs)
        stack.close()
        theirs = next(iter(rates.values()))
        for name, own in rates.items():
            print(f"{name}: {rig.spread(own)} photos a second; {rig.ratio(own, theirs):.2f}×")
        shares = [_fetched_in_a_pass(store, scratch, replicas) / stored for replicas in (1, 2)]
    print(f"fetched in a pass: {shares[0]:.3f}× the bytes, and {shares[1]:.3f}× by two replicas")
    targets.check(
        "1.8× a DataLoader that streams the shards", rig.ratio(rates["batchwire"], theirs) >= 1.8
    )
    targets.check("a server fetches at most 1.1× the shards' bytes", shares[0] <= 1.1)


def main() -> None:
    parts, parser = {"start": start, "rate": rate}, rig.parser(__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--state-size", default="24G", help="for `start`; it must fit on the disk")
    rig.add_photos(parser)
    rig.add_runs(parser, 3, seconds=8)
    rig.add_python(parser)
    arguments, targets = parser.parse_args(), rig.Targets()
    rig.pin(2)
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](arguments, Path(scratch), targets)
    targets.exit()


if __name__ == "__main__":
    main()
