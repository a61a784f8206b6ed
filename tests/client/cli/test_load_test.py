"""Tests the load test command, `batchwire load`, and its reports."""

import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from batchwire._cli.load_test import load_command
from batchwire._cli.load_test.timeline import Timeline
from support.harness import wait_until, write_images


def load(url, dataset, *options):
    program = Path(sys.executable).with_name("batchwire")
    brief = ["--seconds", "1", "--warm-up", "0.2", "--batch-size", "8"]
    command = [program, "load", url, dataset, *brief, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def banner(report):
    """Return the CSS class and the text of the report's banner. Class "short" is bad news."""
    return re.search('<p class="(.*?)">(.*?)</p>', report.read_text()).groups()


def test_the_json_adds_up_and_step_time_acts_as_a_gpu(server):
    options = ["--trainers", 3, "--step-time", 0.1, "--transforms", "CenterCrop(10)", "--verify"]
    run = load(server.url, "pets", *options, "--json")
    result = json.loads(run.stdout)
    assert (run.returncode, result["errors"], result["jobs"], result["cached"]) == (
        0,
        [],
        "ranks",
        0,
    )
    rates = [trainer["samples_per_second"] for trainer in result["per_trainer"]]
    assert (len(rates), sum(rates)) == (3, pytest.approx(result["samples_per_second"]))
    assert 0 < result["samples_per_second"] <= 3 * 8 * 11
    assert result["bytes_per_second"] == pytest.approx(308 * result["samples_per_second"])
    assert result["wait_ms"]["p50"] <= result["wait_ms"]["p95"] <= result["wait_ms"]["p99"]
    assert result["verified"] >= 3


@pytest.mark.slow
def test_thresholds_set_the_exit_status_and_the_report_stays_text(serve, tmp_path):
    name = "<b>&"
    server = serve(write_images(tmp_path / name, {"a": 9}))
    options = ["--jobs", "identical", "--report", tmp_path / "x.html", "--trainers", 2]
    run = load(server.url, name, *options, "--min-samples-per-second", 1e9, "--max-wait-ms", 0)
    assert run.returncode == 1
    for part in ("2, as identical jobs", "100% of the samples", "under 1e+09", "p99 wait is over"):
        assert part in run.stdout
    page = (tmp_path / "x.html").read_text()
    assert (page.count("<svg"), "&lt;b&gt;&amp;" in page) == (3, True)
    assert not any(part in page for part in ("<b>", "http", "<script"))
    kind, text = banner(tmp_path / "x.html")
    assert kind == "short"
    assert text.startswith("The run failed: under 1e+09 samples a second; the p99 wait is over")


def test_a_steady_rate_gives_a_level_timeline():
    """A batch's samples are spread over the time that the batch took.

    If they were counted on arrival, batches that are 0.3 s apart would fill the bins of 0.5 s
    unevenly, with one or two batches each.
    """
    timeline = Timeline(began=100, bin_seconds=0.5)
    for step in range(10):
        timeline.add(last := 100.1 + 0.3 * step, 0.3, 30)
    timeline.finish(103, last, 0.3, 30)
    assert [timeline.samples[number] for number in range(6)] == pytest.approx([50] * 6)


def test_a_stall_at_the_end_leaves_the_timeline_empty():
    timeline = Timeline(began=0, bin_seconds=0.5)
    timeline.add(0.5, 0.5, 30)
    timeline.finish(2, 0.5, 0.5, 30)
    assert [timeline.samples[number] for number in range(4)] == [30, 0, 0, 0]


def load_until_it_stops(server, *options):
    """Run a load test, and stop the server as soon as the trainer has opened its stream."""
    killer = threading.Thread(
        target=lambda: wait_until(lambda: "stream 2" in server.log) and server.stop()
    )
    killer.start()
    run = load(server.url, "pets", "--trainers", 1, *options)
    killer.join()
    return run


@pytest.mark.slow
def test_it_stops_by_itself_when_the_server_goes(serve, data):
    server = serve(data / "pets")
    run = load_until_it_stops(server, "--timeout", 0.3, "--json")
    assert (run.returncode, server.url in json.loads(run.stdout)["errors"][0]) == (1, True)


@pytest.mark.slow
def test_a_server_that_dies_near_the_end_fails_the_run(serve, data):
    run = load_until_it_stops(serve(data / "pets"), "--step-time", 2, "--timeout", 3)
    assert (run.returncode, "The run failed" in run.stdout) == (1, True)
    assert "keeps up" not in run.stdout


@pytest.mark.slow
def test_a_trainer_that_ends_on_a_corrupt_file_fails_the_run(serve, tmp_path):
    root = write_images(tmp_path / "d", {"a": 24})
    (root / "a/0023.png").write_bytes(b"\x89PNG")
    run = load(serve(root).url, "d", "--trainers", 1, "--step-time", 0.1, "--no-shuffle")
    assert (run.returncode, "The run failed: d/train: a/0023.png" in run.stdout) == (1, True)
    assert "keeps up" not in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--trainers", 2], ["--ramp"]])
def test_a_run_in_which_no_batch_arrived_feeds_nobody(server, tmp_path, options):
    brief = [
        "--step-time",
        600,
        "--seconds",
        0.1,
        "--processes",
        1,
        "--report",
        tmp_path / "x.html",
    ]
    run = load(server.url, "pets", *options, *brief)
    assert (run.returncode, "It feeds" in run.stdout, "keeps up" in run.stdout) == (1, False, False)
    said = "The run failed: no batch arrived in 0.1 s. A step took longer than the run."
    assert banner(tmp_path / "x.html") == ("short", f"{said} Raise --seconds.")


@pytest.mark.slow
def test_an_outage_is_not_taken_for_the_servers_limit(serve, data):
    server = serve(data / "pets", workers=0)

    def freeze():
        wait_until(lambda: server.stats().batches_sent > 12, 60)
        server.process.send_signal(signal.SIGSTOP)
        threading.Timer(1.3, server.process.send_signal, [signal.SIGCONT]).start()

    freezer = threading.Thread(target=freeze)
    freezer.start()
    options = ["--trainers", 1, "--step-time", 0.01, "--warm-up", 0, "--seconds", 3]
    said = load(server.url, "pets", *options).stdout
    freezer.join()
    assert re.search(r"result +There was an outage: no server answered for \d\.\d s", said)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--transforms", "__import__('os')"], "unknown transform"),
        (["--ramp"], "needs --step-time"),
        (["--ramp", "--step-time", "1", "--trainers", "2", "--min-trainers", "3"], "--trainers"),
        (["--seconds", "inf"], "--seconds"),
        (["--split", "nope"], "unknown split"),
    ],
)
def test_bad_arguments_are_one_plain_line(server, options, message):
    run = load(server.url, "pets", *options)
    assert (run.returncode, message in run.stderr, len(run.stderr.splitlines())) == (1, True, 1)


@pytest.mark.parametrize(
    ("limit", "tried"),
    [(0, [1]), (2, [1, 2, 4, 3]), (5, [1, 2, 4, 8, 6, 5]), (10, [1, 2, 4, 8, 10])],
)
def test_the_ramp_doubles_and_then_halves_the_gap(monkeypatch, limit, tried):
    def measure(_, trainers):
        result = {"trainers": trainers, "samples_per_second": 1, "errors": [], "advice": ""}
        result["outage_seconds"] = 0
        if trainers <= limit:
            return {**result, "waiting": 0.04, "bottleneck": "trainer"}
        return {**result, "waiting": 0.06, "bottleneck": "storage"}

    monkeypatch.setattr(load_command, "measure", measure)
    result = load_command._ramp(None, maximum=10)
    assert ([each["trainers"] for each in result["ramp"]], result["trainers_fed"]) == (tried, limit)
    assert result["bottleneck"] == ("trainer" if limit == 10 else "storage")


@pytest.mark.slow
def test_the_ramp_stops_at_what_the_server_can_do_and_verify_finds_a_difference(serve, tmp_path):
    (tmp_path / "mine.py").write_text("""
import os, time
class Slow:
    def __len__(self): return 100
    def __getitem__(self, index):
        time.sleep(0.01)
        return {"x": int.from_bytes(os.urandom(4), "little")}
""")
    (tmp_path / "x.toml").write_text('datasets.slow = { format = "python", factory = "mine:Slow" }')
    # The server makes 100 samples a second, and each trainer consumes 40.
    url = serve(tmp_path / "x.toml").url
    options = ["--ramp", "--step-time", 0.2, "--seconds", 3, "--warm-up", 4, "--json"]
    result = json.loads(load(url, "slow", *options, "--report", tmp_path / "x.html").stdout)
    assert (
        banner(tmp_path / "x.html")
        == {
            0: ("short", "It does not feed even one trainer."),
            1: ("", "It feeds 1 trainer. With 2, they wait."),
            2: ("", "It feeds 2 trainers. With 3, they wait."),
        }[result["trainers_fed"]]
    )
    fed = [each["trainers"] for each in result["ramp"] if each["waiting"] < 0.05]
    assert result["trainers_fed"] == max(fed, default=0) <= 2  # a busy machine may feed fewer
    assert result["trainers_fed"] + 1 in [each["trainers"] for each in result["ramp"]]
    # Each trainer consumes 57 samples a second.
    options = ["--ramp", "--trainers", 4, "--step-time", 0.14, "--seconds", 4]
    said = load(url, "slow", *options).stdout
    assert re.search(
        r"It feeds [01] of 4 trainers, so the limit was reached. Feeding 4 takes", said
    )
    assert "storage. The workers mostly wait" in said
    run = load(url, "slow", "--verify", "--trainers", 1)
    assert (run.returncode, "differed when it was fetched again" in run.stdout) == (1, True)
