"""A load test's result in words."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from batchwire._core.text import byte_size, printable
from batchwire._core.verdicts import FED_BELOW

_JOBS = {
    "ranks": "ranks of one job",
    "independent": "independent jobs",
    "identical": "identical jobs",
}


def by_trainers(result: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(result.get("ramp", ()), key=lambda each: each["trainers"])


def _shortfall(result: dict[str, Any], trainers: int, rate: float) -> str:
    needed = trainers * result["batch_size"] / result["step_time"]
    if not 0 < rate < needed:
        return ""
    return (
        f" Feeding {trainers} takes {needed:,.0f} samples a second, {needed / rate:.1f} times the "
        f"{rate:,.0f} that it gave."
    )


def conclusion(result: dict[str, Any]) -> str:
    if result["errors"]:
        return f"The run failed: {result['errors'][0]}"
    if not result["step_time"]:
        return "The trainers took batches as fast as they came, so this rate is the limit."
    if "ramp" in result:
        fed, wanted = result["trainers_fed"], result["trainers_wanted"]
        rate = max(each["samples_per_second"] for each in result["ramp"])
    else:
        fed = sum(each["waiting"] < FED_BELOW for each in result["per_trainer"])
        wanted, rate = result["trainers"], result["samples_per_second"]
    if fed == wanted:
        return f"It feeds {fed} of {wanted} trainers. The limit was not reached."
    reached = f"It feeds {fed} of {wanted} trainers, so the limit was reached."
    return reached + _shortfall(result, wanted, rate)


def rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    waits = ", ".join(f"{name} {value:,.1f} ms" for name, value in result["wait_ms"].items())
    options = f", options {json.dumps(result['options'])}" if result["options"] else ""
    kind = f"as {_JOBS[result['jobs']]}, for {result['seconds']:g} s"
    found = [
        ("server", f"{result['server']}, version {result['server_version']}"),
        ("run", f"{result['date']}, from {result['client']}"),
        ("job", f"{result['dataset']} in batches of {result['batch_size']:,}{options}"),
        ("transforms", result["transforms"] or "none"),
        ("step time", f"{result['step_time']:g} s"),
        ("trainers", f"{result['trainers']}, {kind}"),
        ("samples a second", f"{result['samples_per_second']:,.0f}"),
        ("bytes a second", byte_size(result["bytes_per_second"])),
        ("from caches", f"{result['cached']:.0%} of the samples"),
        ("waiting", f"{result['waiting']:.1%} of the least fed trainer's time"),
        ("wait per batch", waits),
        ("fairness", f"the slowest trainer got {result['fairness']:.0%} of the fastest's rate"),
        ("errors", str(len(result["errors"]))),
        *((f"  {count} times", text) for text, count in Counter(result["errors"]).most_common(5)),
    ]
    if result["verified"]:
        found.append(("verified", f"{result['verified']:,} batches were fetched again"))
    if "ramp" in result:
        tried = ", ".join(f"{e['trainers']}: {e['waiting']:.1%}" for e in by_trainers(result))
        found += [("waiting by trainers", tried), ("trainers fed", str(result["trainers_fed"]))]
    if not result["errors"]:
        found.append(("bottleneck", f"{result['bottleneck']}. {result['advice']}"))
    found += [("result", conclusion(result)), *(("FAILED", text) for text in result["failed"])]
    return [(name, printable(text)) for name, text in found]


def as_text(result: dict[str, Any]) -> str:
    return "\n".join(f"{name:21}{text}" for name, text in rows(result))
