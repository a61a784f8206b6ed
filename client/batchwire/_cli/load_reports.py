"""A load test's result as text, and as a self-contained HTML page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

from batchwire._core.text import byte_size, printable

_JOBS = {
    "ranks": "ranks of one job",
    "independent": "independent jobs",
    "identical": "identical jobs",
}
_STYLE = """
body { max-width: 760px; margin: 32px auto; padding: 0 16px; font: 15px/1.5 system-ui; color: #222 }
th { padding-right: 24px; text-align: left; vertical-align: top; color: #667; font-weight: 400 }
th { white-space: nowrap }
h2 { margin: 28px 0 0; font-size: 16px }
text { font-size: 12px; fill: #667 }
rect { fill: #129a80 }
"""


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    waits = ", ".join(f"{name} {value:,.1f} ms" for name, value in result["wait_ms"].items())
    rows = [
        (
            "trainers",
            f"{result['trainers']}, as {_JOBS[result['jobs']]}, for {result['seconds']:g} s",
        ),
        ("samples a second", f"{result['samples_per_second']:,.0f}"),
        ("bytes a second", byte_size(result["bytes_per_second"])),
        ("from caches", f"{result['cached']:.0%} of the samples"),
        ("wait per batch", waits),
        ("fairness", f"the slowest trainer got {result['fairness']:.0%} of the fastest's rate"),
        ("errors", str(len(result["errors"]))),
        *((f"  {count} times", text) for text, count in Counter(result["errors"]).most_common(5)),
        ("bottleneck", f"{result['bottleneck']}. {result['advice']}"),
    ]
    if result["verified"]:
        rows.append(("verified", f"{result['verified']:,} batches were fetched again"))
    if "ramp" in result:
        tried = ", ".join(f"{each['trainers']}: {each['waiting']:.0%}" for each in result["ramp"])
        rows += [("time spent waiting", tried), ("trainers fed", str(result["trainers_fed"]))]
    rows += [("FAILED", text) for text in result["failed"]]
    return [(name, printable(text)) for name, text in rows]


def as_text(result: dict[str, Any]) -> str:
    return "\n".join(f"{name:20}{text}" for name, text in _rows(result))


def _chart(title: str, values: Sequence[float], labels: Sequence[object]) -> str:
    top, width = max(values, default=0) or 1, 690 / max(1, len(values))
    parts = [
        f'<h2>{title}</h2><svg viewBox="0 0 760 190" role="img" aria-label="{title}">',
        f'<text x="60" y="24" text-anchor="end">{top:,.{1 if top < 100 else 0}f}</text>',
        '<text x="60" y="170" text-anchor="end">0</text>',
        '<path d="M66 20H760M66 170H760" stroke="#dde"/>',
    ]
    for number, (value, label) in enumerate(zip(values, labels, strict=True)):
        x, height = 68 + width * number, 150 * value / top
        parts.append(
            f'<rect x="{x:.1f}" y="{170 - height:.1f}" width="{0.85 * width:.2f}" '
            f'height="{height:.1f}"><title>{label}: {value:,.1f}</title></rect>'
        )
        if number % math.ceil(len(values) / 12) == 0:
            parts.append(
                f'<text x="{x + width / 2:.1f}" y="186" text-anchor="middle">{label}</text>'
            )
    return "".join(parts) + "</svg>"


def as_html(result: dict[str, Any], dataset: str) -> str:
    title = escape(f"batchwire load: {printable(dataset)}")
    table = "".join(f"<tr><th>{escape(name)}<td>{escape(text)}" for name, text in _rows(result))
    timeline, trainers = result["timeline"], result["per_trainer"]
    stride = math.ceil(len(timeline) / 300)
    parts = [timeline[start : start + stride] for start in range(0, len(timeline), stride)]
    times = [f"{result['seconds'] * (n + 1) / len(parts):.1f} s" for n in range(len(parts))]
    charts = [
        _chart("Samples a second, over time", [sum(part) / len(part) for part in parts], times),
        _chart(
            "Samples a second, by trainer",
            [t["samples_per_second"] for t in trainers],
            range(len(trainers)),
        ),
        _chart("Wait per batch, ms", list(result["wait_ms"].values()), list(result["wait_ms"])),
    ]
    if ramp := sorted(result.get("ramp", ()), key=lambda each: each["trainers"]):
        waiting = [100 * each["waiting"] for each in ramp]
        counts = [each["trainers"] for each in ramp]
        charts.append(_chart("Time spent waiting, %, by number of trainers", waiting, counts))
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><h1>{title}</h1><table>{table}</table>{''.join(charts)}</html>\n"
    )
