"""The `batchwire load` command: its arguments, the search of `--ramp`, and its thresholds.

A trainer is "fed" if it spends less than FED_BELOW of its time waiting for batches.
"""

from __future__ import annotations

import argparse
import json
import socket
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from batchwire._cli.arguments import add_job, add_server, loader_settings
from batchwire._cli.load_test import text_report
from batchwire._cli.load_test.html_report import as_html
from batchwire._cli.load_test.measurement import Load, measure
from batchwire._loader import Loader
from batchwire._shared import checks as check
from batchwire._shared.system.cgroups import usable_cpus
from batchwire._shared.verdicts import FED_BELOW

_MAX_TRAINERS, _MAX_SECONDS = 2048, 86_400


def define(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.set_defaults(run=_run)
    add_server(parser, timeout=10)
    add_job(parser)
    add = parser.add_argument
    add("--trainers", type=int, metavar="N", help="default: 4; with --ramp, the most to try: 256")
    add(
        "--jobs",
        choices=["ranks", "independent", "identical"],
        default="ranks",
        help="what the trainers are (default: ranks of one job)",
    )
    add("--seconds", type=float, default=10, metavar="S", help="default: 10")
    add("--warm-up", type=float, default=2, metavar="S", help="not counted (default: 2)")
    add("--step-time", type=float, default=0, metavar="S", help="seconds that a GPU takes a batch")
    add("--processes", type=int, default=usable_cpus(), metavar="N", help="default: one per CPU")
    add(
        "--transport",
        choices=["grpc", "auto"],
        default="grpc",
        help="auto lets the trainers share the server's memory (default: grpc, as remote ones use)",
    )
    add("--ramp", action="store_true", help="find how many trainers can be fed")
    add(
        "--verify",
        type=float,
        nargs="?",
        const=0.02,
        default=0,
        metavar="SHARE",
        help="fetch this share of the batches again, and compare (0.02)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--report", type=Path, metavar="FILE", help="write an HTML page")
    add = parser.add_argument_group(
        "thresholds (the command exits 1 if one is missed)"
    ).add_argument
    add("--min-samples-per-second", type=float, default=0, metavar="RATE")
    add("--max-wait-ms", type=float, metavar="MS", help="for the 99th percentile")
    add("--min-trainers", type=int, default=0, metavar="N", help="that --ramp finds can be fed")


def _ramp(load: Load, maximum: int) -> dict[str, Any]:
    """Find how many trainers are fed: double their number until they wait, then bisect."""
    results: dict[int, dict[str, Any]] = {}
    fed, starved, trainers, is_inconclusive = 0, maximum + 1, 1, False
    while fed + 1 < starved:
        result = results[trainers] = measure(load, trainers)
        has_waited = result["waiting"] >= FED_BELOW
        # With neither a wait nor a batch, the run was too short for its steps.
        if is_inconclusive := bool(result["errors"]) or not (
            has_waited or result["samples_per_second"]
        ):
            break
        fed, starved = (fed, trainers) if has_waited else (trainers, starved)
        trainers = min(maximum, 2 * fed) if starved > maximum else (fed + starved) // 2
    shown = result if is_inconclusive else results.get(fed, result)
    limit = result if is_inconclusive else results.get(starved, shown)  # It shows the bottleneck.
    kept = ("trainers", "waiting", "samples_per_second")
    return {
        **shown,
        **{name: limit[name] for name in ("bottleneck", "advice")},
        "outage_seconds": max(each["outage_seconds"] for each in results.values()),
        "ramp": [{name: each[name] for name in kept} for each in results.values()],
        "trainers_fed": fed,
    }


def _failures(result: dict[str, Any], arguments: argparse.Namespace) -> list[str]:
    rate, minimum = result["samples_per_second"], arguments.min_samples_per_second
    wait, maximum = result["wait_ms"]["p99"], arguments.max_wait_ms
    checks = {
        "there were errors": bool(result["errors"]),
        "no batch arrived": not rate,
        "no batch could be verified": bool(arguments.verify) and not result["verified"],
        f"under {minimum:g} samples a second": rate < minimum,
        f"the p99 wait is over {maximum} ms": maximum is not None and wait > maximum,
        f"under {arguments.min_trainers} trainers were fed": result.get("trainers_fed", 0)
        < arguments.min_trainers,
    }
    return [text for text, failed in checks.items() if failed]


def _try_the_job(load: Load, arguments: argparse.Namespace) -> dict[str, Any]:
    """Fetch one batch, so that a bad job fails early. Return the report's header fields."""
    loader = Loader(**load.of_trainer(0, 1))
    loader.batch(0)
    return {
        "date": datetime.now().astimezone().isoformat(" ", "seconds"),
        "server": str(loader._job.connection),  # This text has no token.
        "server_version": loader._job.server_version,
        "client": socket.gethostname(),
        "dataset": f"{loader.dataset.name}/{loader.dataset.split}",
        "batch_size": arguments.batch_size,
        "transforms": arguments.transforms,
        "options": load.settings["options"],
        "step_time": load.step_time,
    }


def _run(arguments: argparse.Namespace) -> None:
    trainers = 256 if arguments.ramp else 4
    if arguments.trainers is not None:
        trainers = check.integer("--trainers", arguments.trainers, 1, _MAX_TRAINERS)
    load = Load(
        settings={
            **loader_settings(arguments),
            "shuffle": True if arguments.shuffle is None else arguments.shuffle,
            "transport": arguments.transport,
        },
        jobs=arguments.jobs,
        seconds=check.number("--seconds", arguments.seconds, 0.1, _MAX_SECONDS),
        warm_up=check.number("--warm-up", arguments.warm_up, 0, _MAX_SECONDS),
        step_time=check.number("--step-time", arguments.step_time, 0, 3600),
        verify=check.number("--verify", arguments.verify, 0, 1),
        processes=check.integer("--processes", arguments.processes, 1, _MAX_TRAINERS),
    )
    if arguments.ramp and not load.step_time:
        raise ValueError("--ramp needs --step-time: a trainer that takes no time always waits")
    if arguments.min_trainers and not arguments.ramp:
        raise ValueError("--min-trainers needs --ramp")
    if arguments.min_trainers > trainers:
        raise ValueError(f"--min-trainers is above the {trainers} that are tried; raise --trainers")
    if arguments.report and not arguments.report.parent.is_dir():
        raise ValueError(f"--report: there is no folder {arguments.report.parent}")
    about = _try_the_job(load, arguments)
    result = about | (_ramp(load, trainers) if arguments.ramp else measure(load, trainers))
    if arguments.ramp:  # Without either option, the ramp has no target and only counts.
        result["trainers_wanted"] = arguments.min_trainers or arguments.trainers
    result["failed"] = _failures(result, arguments)
    print(json.dumps(result) if arguments.json else text_report.as_text(result))
    if arguments.report:
        arguments.report.write_text(as_html(result), encoding="utf-8")
    sys.exit(1 if result["failed"] else 0)
