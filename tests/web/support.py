"""Steps that the browser tests share."""

import io
import os
import re
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.support import listening, wait_until
from tokencx_api.app import create_app
from tokencx_core.jobs.store import Jobs
from tokencx_worker.serving import embedded
from tokencx_worker.serving.jobs.child import JobRun

ADMIN, READER = "admin-key-0123456789", "reader-key-0123456789"
MARKUP = "<img src=x onerror=alert(1)> & 'ö'"
AXE = Path(__file__).parents[2] / "node_modules" / "axe-core" / "axe.min.js"
PATIENCE = int(os.environ.get("BROWSER_PATIENCE_MS", 180_000))  # only a failing test waits for it


def _run_in_thread(settings, job, _):
    with job.held(wait=1) as record:
        if record is not None:
            JobRun(settings, job, record).run()


@contextmanager
def real_server(settings):
    """An admin's client of a server with the real worker, once it is ready.

    Long tasks run in the server's process, since a child would import torch for each of them.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedded, "run_in_child", _run_in_thread)
        with (
            listening(create_app(settings, embedded.EmbeddedQueue(settings))) as port,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                auth=("", ADMIN),
                timeout=PATIENCE / 1000,
                # httpx and uvicorn both drop an idle connection after 5 s, which is a race.
                limits=httpx.Limits(max_keepalive_connections=0),
            ) as client,
        ):
            wait_until(lambda: client.get("/readyz").is_success)
            yield client


@contextmanager
def tab(browser, origin, console):
    context = browser.new_context(
        base_url=origin,
        viewport={"width": 1200, "height": 800},
        permissions=["clipboard-read", "clipboard-write"],
    )
    context.set_default_timeout(PATIENCE)
    own = (f"{origin}/", "blob:", "data:")
    context.on("console", lambda line: line.type == "error" and console.append(line.text))
    context.on("weberror", lambda raised: console.append(str(raised.error)))
    context.on("request", lambda sent: sent.url.startswith(own) or console.append(sent.url))
    yield context.new_page()
    context.close()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def settled(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def upload(page, data, name="photo.png", waits=True):
    with page.expect_file_chooser() as chooser:
        button(page, "Choose photos").click()
    chooser.value.set_files(as_files({name: data}))
    expect(page.locator(".toolbar .file")).to_have_text(name)
    if waits:
        settled(page)


def choose_class(panel, label):
    search = panel.get_by_label("Search any other class")
    search.fill(label)
    search.press("Enter")
    expect(panel.locator(".sentence h2")).to_contain_text(f"{label}:")
    settled(panel)


def download(page, panel, format):
    panel.get_by_label("Format").select_option(format)
    with page.expect_download() as saved:
        button(panel, "Download").click()
    return saved.value


def as_files(photos):
    return [
        {"name": name, "mimeType": "image/png", "buffer": data} for name, data in photos.items()
    ]


def finished(api, response):
    """The id of a job that was just submitted, once it has finished."""
    path = f"/jobs/{response.raise_for_status().json()['id']}"
    wait_until(lambda: api.get(path).json()["ended_at"])
    job = api.get(path).json()
    assert job["state"] == "finished", job
    return job["id"]


def waiting_job(page, home):
    """The one job that the page has started, for a test that does the build worker's part."""
    expect(page.get_by_role("progressbar")).to_be_visible()
    [found] = Jobs(home).unfinished()
    return found


class Held:
    """Keeps the page's requests that fit a pattern from the server, until they are let go."""

    def __init__(self, page, pattern):
        self.page, self.routes, self.is_open = page, [], False
        page.route(re.compile(pattern), self._take)

    def _take(self, route):
        self.routes.append(route)
        if self.is_open:
            route.continue_()

    def wait(self):
        wait_until(lambda: self.page.wait_for_timeout(1) or self.routes)

    def let_go(self):
        self.wait()
        self.is_open = True
        for route in self.routes.copy():
            route.continue_()


def expect_loaded(image):
    """Its size is known before it has loaded, and only then does its frame take its proportions."""
    is_shown = """(image) => {
        image.scrollIntoView({block: "nearest"});
        const frame = image.closest(".overlay");
        return image.complete && image.naturalWidth > 0
            && (!frame || frame.style.getPropertyValue("--ratio") !== "");
    }"""
    wait_until(lambda: image.evaluate(is_shown) or image.page.wait_for_timeout(30))


def on_screen(frame, size=None):
    """The pixels of a photo under its one layer, as the browser draws them."""
    expect_loaded(frame.locator("img").first)
    expect(frame.locator(".layer")).to_have_count(1)
    expect_loaded(frame.locator(".layer"))
    shown = Image.open(io.BytesIO(frame.screenshot())).convert("RGB")
    return np.array(shown.resize(size or shown.size), int)


def expect_logged(page, console, words):
    """Takes expected errors out of the console. The page may show them before they are logged."""

    def is_logged():
        page.wait_for_timeout(1)  # events arrive only during a call
        return any(words in line for line in console)

    wait_until(is_logged)
    console[:] = [line for line in console if words not in line]


def check_access(page):
    """No serious axe-core finding and no sideways scrolling: wide and light, narrow and dark."""
    assert AXE.exists(), "axe-core is missing; `make test` or `npm ci` installs it"
    if page.evaluate("typeof axe === 'undefined'"):
        page.evaluate(AXE.read_text("utf-8"))
    serious = """async (rules) => {
        const options = {preload: false, resultTypes: ["violations"], runOnly: rules ?? undefined};
        const {violations} = await axe.run(options);
        return violations
            .filter(({impact}) => ["serious", "critical"].includes(impact))
            .map(({id, nodes}) => [id, nodes[0].html]);
    }"""
    # The markup is the same in both, so the second run has only the rules that depend on the style.
    by_style = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
    for scheme, width, rules in (("dark", 340, None), ("light", 1200, by_style)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(serious, rules) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
