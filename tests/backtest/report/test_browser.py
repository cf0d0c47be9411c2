import shutil

import pytest
from playwright.sync_api import sync_playwright

import backtest
import jaxbo
from backtest.strategies import sma_cross
from tests.support.pages import RUN_SECTIONS, TUNED_SECTIONS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = "--disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = "<img src=missing.png onerror=alert(1)>" + "x" * 80

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="no Chromium is installed"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--no-first-run", *OFFLINE.split()]
        )


@pytest.fixture(scope="module")
def directory(market, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reports")
    tuned = backtest.tune(sma_cross, {MARKUP: market}, trials=12, sampler=jaxbo.Random(), choose="best")
    tuned.open_holdout()[MARKUP].report(directory / "run.html")
    tuned.report(directory / "tuned.html", command=MARKUP)
    return directory


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(("name", "sections"), [("tuned", TUNED_SECTIONS), ("run", RUN_SECTIONS)])
def test_report_renders_all_sections_without_overflow_or_requests(browser, directory, name, sections, width):
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror"):
        page.on(event, lambda message: errors.append(str(message)))
    page.goto(url := (directory / f"{name}.html").as_uri())
    assert [section.get_attribute("id") for section in page.locator("section:visible").all()] == sections
    assert MARKUP in page.locator("h1").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#equity path.line.strategy").bounding_box()["width"] > 0.6 * width
    assert page.locator("#equity text").first.bounding_box()["height"] >= 12
    assert (requests, errors) == ([url], [])
