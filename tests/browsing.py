"""A report, open in headless Chromium."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
# Where plotly drew a point, a bar, a slice or a tile of the icicle.
_MARKS = ".scatterlayer .point, .barlayer .point path, .slice path"


def chromium():
    return os.environ.get("OPSCOPE_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


@contextlib.contextmanager
def opened(file, scheme="light", width=1400):
    """Yield the report, once it is drawn. Any console error, dialog or request then fails."""
    address, problems = Path(file).absolute().as_uri(), []

    def on_request(request):
        if request.url != address and not request.url.startswith(("data:", "blob:")):
            problems.append(f"request: {request.url}")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=_QUIET)
        page = browser.new_page(
            color_scheme=scheme,
            viewport={"width": width, "height": 900},
            permissions=["clipboard-read", "clipboard-write"],
        )
        page.set_default_timeout(90_000)
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", on_request)
        page.goto(address)
        assert not problems
        page.wait_for_selector("body[data-ready]")
        yield Report(page)
        assert not problems


class Report:
    def __init__(self, page):
        self.page = page

    def titles(self):
        return self.page.locator("figure h3").all_text_contents()

    def card(self, title):
        """Return the first card whose title holds this text."""
        return self.page.locator("figure", has=self.page.locator("h3", has_text=title)).first

    def data(self, title):
        """Return what a chart was drawn from: the fields of its card."""
        return json.loads(self.card(title).locator("script").text_content())

    def rows(self, title):
        """Return the cells' texts in each row of a table that is in view."""
        rows = self.card(title).locator("tbody tr:not([hidden])")
        return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")

    def row(self, title, name):
        return self.card(title).locator(f"tr[data-name={json.dumps(name, ensure_ascii=False)}]")

    def click_mark(self, title, index=0):
        """Click a mark of a chart with the mouse, as plotly finds its points by position."""
        self.page.wait_for_selector("body:not([aria-busy])")
        mark = self.card(title).locator(_MARKS).nth(index)
        mark.evaluate("mark => mark.scrollIntoView({block: 'center'})")
        box = mark.bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        # Another chart may still show the label of an earlier click.
        self.card(title).locator(".hovertext").first.wait_for(state="attached")
        self.page.mouse.down()
        self.page.mouse.up()

    def selected(self):
        """Wait for a selection, and return its name."""
        return self.page.wait_for_selector("#selected").text_content()

    def copied(self):
        """Wait for the clipboard, which a click fills only some time after it."""
        for _ in range(600):
            if text := self.page.evaluate("navigator.clipboard.readText()"):
                return text
            self.page.wait_for_timeout(100)
        return None

    def ticks(self, title, letter):
        """Return the text and the transform of each tick of a chart's axis."""
        self.page.wait_for_selector("body:not([aria-busy])")
        ticks = self.card(title).locator(f".{letter}tick text")
        return ticks.evaluate_all(
            "all => all.map(each => [each.textContent.trim(), each.getAttribute('transform')])"
        )

    def lit(self, title):
        """Count the names that stand out in a chart or a timeline."""
        return int(self.card(title).locator(".drawing").get_attribute("data-lit"))
