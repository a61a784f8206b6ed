"""The status page and the load report, in Chromium."""

import contextlib
import re
import signal
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import writers
from batchwire import transforms as T
from harness import run_python, secret_of, server_command, tool, write_images

MONITOR = ["--monitor", "127.0.0.1:0"]
MARKUP = '<img src=x onerror="window.hacked=1">'
NARROW = {"width": 390, "height": 700}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=quiet)


@pytest.fixture
def visit(browser):
    pages, errors = [], []

    def open_page(url, token=None, **options):
        login = token and {"username": "", "password": token}
        pages.append(browser.new_page(ignore_https_errors=True, http_credentials=login, **options))
        pages[-1].on("pageerror", lambda error: errors.append(error))
        pages[-1].goto(url, wait_until="domcontentloaded")  # a prompt keeps it from loading
        return pages[-1]

    yield open_page
    for page in pages:
        page.context.close()
    assert errors == []


@contextlib.contextmanager
def training(loader, step_seconds):
    done = threading.Event()

    def train():
        for _ in loader.forever():
            if done.wait(step_seconds):
                return

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        loader.close()


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    heights = (
        "[...document.querySelectorAll('svg text')].map(t => t.getBoundingClientRect().height)"
    )
    assert min(page.evaluate(heights)) >= 11


def test_an_idle_page_says_how_to_connect_and_a_busy_one_who_is_not_fed(sabotaged, data, visit):
    server = sabotaged(data / "pets", data / "copies", *MONITOR, workers=2)
    page = visit(server.page)
    headline = page.get_by_role("status")
    expect(headline).to_contain_text("No trainer is connected")
    assert "image" in run_python(page.locator("#connect pre").inner_text())
    quick = server.loader("copies", seed=5)
    with training(quick, 0.5):
        expect(headline).to_contain_text("The job is fed")
        expect(page.locator("#connect")).to_be_hidden()
        (server.orders / "pets.200").touch()
        with training(server.loader("pets", seed=6, batch_size=2), 0.02):
            expect(headline).to_contain_text("1 of 2 jobs is not fed")
            expect(headline).to_contain_text(
                re.compile(r"pets/train waits \d+%.*storage.*faster disk")
            )
            cards = page.locator("#jobs article")
            expect(cards.filter(has_text="seed 6")).to_have_attribute("data-state", "waiting")
            expect(cards.filter(has_text="seed 5")).to_have_attribute("data-state", "fed")
            assert len(set(cards.locator("h3").all_inner_texts())) == cards.count() >= 2
            expect(page.locator("#waits .line")).to_have_attribute("d", re.compile("L"))
            (server.orders / "pets.hang").touch()
            expect(headline).to_contain_text("A worker has spent")
            (server.orders / "pets.hang").unlink()
            for worker in server.workers():
                worker.kill()


def test_stage_times_are_each_jobs_own_and_recent(sabotaged, data, visit):
    server = sabotaged(data / "pets", data / "copies", *MONITOR)
    list(islice(server.loader("copies", transforms=[T.Pad(1)]).forever(), 300))
    page = visit(server.page)
    list(islice(server.loader("pets", transforms=[T.Resize(9)], batch_size=100).forever(), 50))
    with training(server.loader("pets", transforms=[T.Resize(9)], batch_size=2), 0.01):
        card = page.locator("#jobs article", has_text="pets/train")
        card.locator("summary").click()
        expect(card.locator("table")).to_contain_text("Resize")
        expect(card.locator("table")).not_to_contain_text("Pad")
        (server.orders / "pets.50").touch()
        # An average since its start would stay under 12 ms. Reads now take 50, and overlap.
        expect(card.locator("tbody tr").first).to_have_text(re.compile(r"^read\d+%[2-9]\d ms"))


def test_a_secured_page_says_where_the_token_is_and_why_it_is_stale(serve, data, tmp_path, visit):
    state = ["--state", tmp_path]
    server_command("token", "add", "guest", *state)
    server = serve(data / "pets", *MONITOR, "--secure", *state)
    expect(visit(server.page).locator("body")).to_contain_text("batchwire-server url")
    guest = visit(server.page, secret_of(server_command("url", "--token", "guest", *state)))
    page = visit(server.page, secret_of(server_command("url", *state)))
    headline = page.get_by_role("status")
    for each in (guest, page):
        expect(each.locator("#datasets")).to_contain_text("pets/train")
    server_command("token", "revoke", "guest", *state)
    server.reload()
    expect(guest.get_by_role("status")).to_contain_text(re.compile("Stale.*has been revoked"))
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(headline).to_contain_text(re.compile("Stale.*frozen"))
        expect(page.locator("main")).to_have_css("opacity", "0.35")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(headline).to_contain_text("No trainer is connected")
    server.stop()
    expect(headline).to_contain_text(re.compile("Stale.*has stopped"))


def test_the_page_holds_still_fits_a_phone_and_shows_names_whole(serve, tmp_path, visit):
    long = "a_long_and_much_repeated_name_" * 4
    names = ["café", "кошка", "猫", f"{long}1", f"{long}2", MARKUP]
    root = write_images(tmp_path / "d", dict.fromkeys(names, 4))
    for number in range(15):
        writers.write(root / f"猫/bad{number}.png", "")
    server = serve(root, *MONITOR)
    loader = server.loader("d", batch_size=39, shuffle=False, on_error="replace")
    with training(loader, 0.1):
        page, requests = visit(server.page, viewport=NARROW), []
        page.on("request", lambda request: requests.append(request.url))
        expect(page.locator("#bad tr")).to_have_count(15)
        expect(page.locator("#bad-count")).to_have_text("15 met so far")
        assert_fits(page)

        button = page.get_by_role("button", name="Show batch")
        button.scroll_into_view_if_needed()
        page.locator("#jobs .who").select_text()
        place = "[scrollY, getSelection().toString()]"
        before, held = page.evaluate(place), button.element_handle()
        for _ in range(3):
            with page.expect_response(re.compile("status.json")):
                pass
        assert page.evaluate(place) == before
        assert before[0] > 0 and "seed 0" in before[1]
        held.click()

        picture = page.locator("#batch img")
        expect(picture).to_be_in_viewport(ratio=1)
        captions = page.locator("#batch li").all_inner_texts()
        assert {each.partition(": ")[2] for each in captions} == set(names)
        assert page.evaluate("[document.images.length, window.hacked]") == [1, None]
        assert all(request.startswith((server.page, "data:")) for request in requests)


def test_a_load_report_stands_alone_and_fits_a_phone(serve, data, tmp_path, visit):
    server = serve(data / "pets", "--secure", "--state", tmp_path)
    url, report = server_command("url", "--state", tmp_path), tmp_path / "report.html"
    command = [Path(sys.executable).with_name("batchwire"), "load", url, "pets", "--ramp"]
    command += ["--trainers", "3", "--step-time", "0.3", "--seconds", "3", "--warm-up", "4"]
    subprocess.run([*command, "--transforms", "Resize((9, 9))", "--report", report], check=True)
    assert secret_of(url) not in report.read_text()
    page = visit(report.as_uri(), viewport=NARROW)
    for part in (server.url, "pets/train", "Resize((9, 9))", "0.3 s", time.strftime("%Y-%m-")):
        expect(page.locator("table")).to_contain_text(part)
    expect(page.locator("p")).to_have_text("It feeds 3 of 3 trainers. The limit was not reached.")
    assert_fits(page)
    ramp, timeline = page.locator("svg").all()[:2]
    assert ramp.locator("text").all_text_contents()[2:] == ["1", "2", "3", "fed below 5%"]
    heights = "svg => [...svg.querySelectorAll('rect')].map(each => each.height.baseVal.value)"
    assert max(ramp.evaluate(heights)) < 70  # the line is at half of the 140
    bars = timeline.evaluate(heights)
    assert (len(bars), max(bars)) == (6, 140)
