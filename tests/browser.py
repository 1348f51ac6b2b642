"""Headless Chromium, kept to the addresses that a test gives it."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
from conftest import require
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def require_chromium():
    require(CHROMIUM, "needs `chromium` on PATH")


@contextmanager
def open_page(home, width=1400, height=900):
    """A page, and a list that collects its requests to anywhere but `home`. Those are blocked, not sent."""
    require_chromium()
    outside = []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(re.compile(f"^(?!{re.escape(home)})"), refuse)
        yield page, outside


def overflow(page):
    """How many pixels the page is wider than its window."""
    return page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")


def assert_shows(text, *values):
    """The numbers in `text` are `values`, each to the digits shown. A percentage is a share."""
    numbers = re.findall(r"(?<![@\w.])[-+]?\d[\d,]*(?:\.\d+)?%?", re.sub(r"\d{4}-\d\d-\d\d|\b1d\b", "", text))
    defined = [value for value in values if not np.isnan(value)]
    assert len(numbers) == len(defined), (text, values)
    for number, value in zip(numbers, defined, strict=True):
        digits, scale = number.rstrip("%,").replace(",", ""), 100 if number.endswith("%") else 1
        assert abs(float(digits) - value * scale) <= 0.50001 * 10 ** -len(digits.partition(".")[2]), (text, values)
