"""Steps that the browser tests share."""

import re
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.api.support import wait_until
from tokencx_core.jobs.store import Jobs

ADMIN, READER = "admin-key-0123456789", "reader-key-0123456789"
MARKUP = "<img src=x onerror=alert(1)> & 'ö'"
AXE = Path(__file__).parents[2] / "node_modules" / "axe-core" / "axe.min.js"
PATIENCE = 180_000  # milliseconds; only a failing test waits for it


@contextmanager
def tab(browser, origin, console):
    context = browser.new_context(
        base_url=origin,
        viewport={"width": 1200, "height": 800},
        permissions=["clipboard-read", "clipboard-write"],
    )
    context.set_default_timeout(PATIENCE)
    page, own = context.new_page(), (f"{origin}/", "blob:", "data:")
    page.on("console", lambda line: line.type == "error" and console.append(line.text))
    page.on("pageerror", lambda error: console.append(str(error)))
    page.on("request", lambda sent: sent.url.startswith(own) or console.append(sent.url))
    yield page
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
    wait_until(lambda: page.wait_for_timeout(1) or Jobs(home).unfinished())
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
    wait_until(lambda: image.evaluate(is_shown))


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
    page.evaluate(AXE.read_text("utf-8"))
    for scheme, width in (("dark", 340), ("light", 1200)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        found = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")
        serious = [v for v in found["violations"] if v["impact"] in ("serious", "critical")]
        assert not serious, [(v["id"], v["nodes"][0]["html"]) for v in serious]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
