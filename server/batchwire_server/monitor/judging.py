"""Whether a job is fed, and if not, why and what to add."""

import math
import time
from typing import Literal, NamedTuple

from batchwire._core.verdicts import FED_BELOW, Spent, judge, workers_time
from batchwire_server.service.activity import Activity
from batchwire_server.service.parts import Parts

_STARTING_SECONDS = 2.4  # of faded time, which comes to this after about six seconds
_BUSY = 0.8
_MOST_TO_EXTRAPOLATE = 0.95

State = Literal["failing", "waiting", "fed", "unknown", "idle", "ended"]


class Finding(NamedTuple):
    state: State
    verdict: str
    advice: str
    waiting: float | None = None
    """The share of its time, for the trainer that waits the most."""


def finding_for(activity: Activity, parts: Parts) -> Finding:
    silence = time.monotonic() - activity.heard_at
    if activity.last_failure:
        return Finding("failing", "its last batch failed", activity.last_failure)
    if not activity.trainers:
        return Finding("ended", f"left {silence:.0f} s ago", "")
    worst = max(activity.trainers.values(), key=lambda each: (each.share, each.elapsed))
    starved = activity.starved / len(activity.trainers) / (activity.seconds or 1)
    if starved > 0.5 and (hang := _hang(activity, parts)):
        return Finding("waiting", "a sample takes very long", hang, worst.share or None)
    if not activity.is_heard and starved < FED_BELOW:
        return Finding("idle", f"has asked for nothing for {silence:.0f} s", "")
    if not worst.elapsed:
        return _without_reports(activity, starved)
    walls = {name: wall for name, (wall, _) in activity.stages.items()}
    at_server = workers_time(walls, activity.blocked)
    spent = Spent(worst.elapsed, worst.waited, worst.tail, starved * worst.elapsed, *at_server)
    waiting, verdict, advice = judge(spent)
    if waiting < FED_BELOW:
        return Finding("fed", "", "", waiting)
    if verdict == "server CPU":
        advice = _more_cores(activity, parts, waiting, at_server[1]) or advice
    elif verdict == "network" and any(x.busy > _BUSY for x in parts.serving.loads.values()):
        advice = f"Raise --serving-processes above {parts.serving.size}, on a node with the cores."
        return Finding("waiting", "a serving process is busy", advice, waiting)
    return Finding("waiting", "its own CPU" if verdict == "trainer" else verdict, advice, waiting)


def _hang(activity: Activity, parts: Parts) -> str:
    stuck = [each for each in parts.scheduler.pool.stuck_on() if each[0].job == activity.job]
    if not stuck:
        return ""
    _, sample, seconds = max(stuck, key=lambda each: each[2])
    return (
        f"A worker has spent {seconds:.0f} s on {sample or 'one of its samples'}. Check the "
        f"storage and the code behind {activity.job.label}."
    )


def _without_reports(activity: Activity, starved: float) -> Finding:
    if activity.seconds < _STARTING_SECONDS:
        return Finding("unknown", "starting", "")
    advice = f"The server had nothing ready for it for {min(1, starved):.0%} of the time."
    return Finding("unknown", "its client does not report its waits", advice)


def _more_cores(activity: Activity, parts: Parts, waiting: float, working: float) -> str:
    """From the cores that it uses now, if it still does something besides waiting."""
    advice = []
    if waiting < _MOST_TO_EXTRAPOLATE and working and activity.seconds:
        cores = math.ceil(working / activity.seconds * waiting / (1 - waiting))
        plural = "" if cores == 1 else "s"
        advice.append(
            f"Add about {cores} core{plural}, here or in a replica, or make the pipeline cheaper."
        )
    others = {team.name for team in parts.scheduler.wanting_teams} - {activity.token}
    if others and activity.token:
        advice.append(f"It competes with {min(others)}; a larger --share would give it more.")
    return " ".join(advice)
