"""A report in Chromium, and what it shows there."""

import os
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def opened(folder, width=1280):
    """Any dialog, console message, error or request for another file than a page fails the test."""
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser, heard, asked = playwright.chromium.launch(executable_path=chromium), [], []
        page = browser.new_page(
            viewport={"width": width, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
        )
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: heard.append(str(what)))
        page.on("request", lambda request: asked.append(request.url))
        page.goto((folder / "report.html").absolute().as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page
        others = [url[:99] for url in asked if not url.startswith(("data:", "blob:")) and not url.endswith(".html")]
        assert not heard + others, heard + others


def table_of(page, caption):
    return page.locator(".table", has=page.locator(".caption", has_text=caption)).first


def read_table(page, caption):
    """The texts of its cells, by the keys of their columns."""
    keys, *rows = (
        table_of(page, caption)
        .locator("table")
        .evaluate(
            "table => [...table.rows].map(row => [...row.cells].map(cell => cell.dataset.key ?? cell.textContent))"
        )
    )
    return pd.DataFrame(rows, columns=keys)


def numbers(texts):
    """Shares where they are percentages, and NaN for n/a."""
    values = pd.to_numeric(texts.str.replace(r"[,%±]", "", regex=True), errors="coerce")
    return (values / texts.str.endswith("%").map({True: 100, False: 1})).to_numpy()


def plotted(page, name):
    """For each panel of a chart, the traces, marks and range of x that plotly was last given."""
    return page.locator(f"#{name} .js-plotly-plot").evaluate_all(
        """plots => plots.map(({data, layout}) => ({data, shapes: layout.shapes ?? [], range: layout.xaxis.range}))"""
    )


def pixels(viewer, colour=None):
    """Of the axial slice: how many have a colour, and their mean place across it from 0 to 1; or else a checksum."""
    return viewer.locator(".slice canvas").first.evaluate(
        """(canvas, colour) => {
            const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
            copy.drawImage(canvas, 0, 0);
            const { data } = copy.getImageData(0, 0, canvas.width, canvas.height), found = [];
            if (!colour) return data.reduce((sum, value, n) => sum + value * (1 + n % 7), 0);
            for (let n = 0; n < data.length / 4; n++) {
                if (colour.every((value, channel) => data[4 * n + channel] === value)) found.push(n % canvas.width);
            }
            return [found.length, found.reduce((a, b) => a + b, 0) / found.length / canvas.width];
        }""",
        colour,
    )


def until(page, condition):
    """The page forbids `eval`, which Playwright's own waiting needs."""
    for _ in range(200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"never true: {condition}")
