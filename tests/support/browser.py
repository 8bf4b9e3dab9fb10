"""Headless Chromium, with a log of every request that a page makes, and ways to read a report."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = [
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "window-size=1200,1000",
]


@contextmanager
def chromium(profile):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = ["no-sandbox"] if os.geteuid() == 0 else []
    for flag in (*_FLAGS, *as_root, f"user-data-dir={profile}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def wait_for_charts(browser):
    """Wait until the charts are drawn for the window's present width."""
    script = "return document.body?.dataset.drawn == innerWidth"
    WebDriverWait(browser, 60, 0.05).until(lambda _: browser.execute_script(script))


@contextmanager
def emulating(browser, width=1200, scheme="light", media="screen"):
    """Show the open report in another window, colour scheme or medium."""

    def show(width, scheme, media):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"media": media, "features": features}
        )
        WebDriverWait(browser, 60, 0.05).until(
            lambda _: browser.execute_script("return innerWidth") == width
        )
        wait_for_charts(browser)

    show(width, scheme, media)
    try:
        yield
    finally:
        show(1200, "light", "screen")


def open_report(browser, path):
    """Waits for the charts. Returns the addresses that the page asked for."""
    browser.get(path.as_uri())
    wait_for_charts(browser)
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    return {
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
        and event["params"]["documentURL"] == path.as_uri()
    }


def each(page, selector, expression):
    """Evaluate a JavaScript expression for each element `e` that a selector finds."""
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
    return page.execute_script(script, selector)


def texts(page, selector):
    return each(page, selector, "e.textContent")


def cells(page, table):
    return each(page, f"{table} tbody tr", "[...e.cells].map(c => c.textContent)")


def explained_terms(page):
    """Return the terms that a report explains. No acronym may come before its explanation."""
    shown = """(() => {
        const copy = e.cloneNode(true);
        copy.querySelectorAll("script, svg, .downloads, .rows tbody, .letters td, dd")
            .forEach(each => each.remove());
        copy.querySelectorAll("td, th, p, h4, dt, span").forEach(each => each.append(" "));
        const terms = (e.matches("figure") ? e : e.parentNode).querySelectorAll(":scope > dl dt");
        return [copy.textContent, [...terms].map(term => term.textContent)];
    })()"""
    explained = []
    for text, terms in each(page, ".verdict, figure", shown):
        explained += terms
        acronyms = re.findall(r"\b(?:[A-Z]{2,}(?:-[A-Z]+)?|F1|R²)", text)
        assert set(acronyms) <= set(explained), text
    assert sorted(explained) == sorted(texts(page, "#glossary dt"))
    return explained
