"""The page outlasts a server that goes away, and one that starts to ask for keys."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.web.support import ADMIN, as_files, button, expect_logged, upload


def lose_once(page, pattern, after=0):
    """One request that fits is refused, as by a server that has stopped."""
    seen = []

    def take(route):
        seen.append(route)
        route.abort("connectionrefused") if len(seen) == after + 1 else route.continue_()

    page.route(re.compile(pattern), take)


def test_a_view_and_an_explanation_come_once_the_server_is_back(page, console):
    expect(button(page, "Choose photos")).to_be_visible()
    for step, shown in (
        (lambda: upload(page, encode(picture()), waits=False), ".concept"),
        (page.get_by_role("link", name="Banks").click, "article.named"),
    ):
        page.context.set_offline(True)
        step()
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
        page.context.set_offline(False)
        expect(page.locator(shown).first).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)
    expect_logged(page, console, "ERR_INTERNET_DISCONNECTED")


@pytest.mark.parametrize(("pattern", "after"), [(r"/models$", 0), (r"/jobs/\w+$", 1)])
def test_a_lost_poll_stops_neither_the_start_nor_a_job(page, console, pattern, after):
    expect(button(page, "Choose photos")).to_be_visible()
    lose_once(page, pattern, after)
    page.goto("/?anew#audit?task=explain")
    page.get_by_label("Photos", exact=True).set_input_files(as_files({"a.png": encode(picture())}))
    button(page, "Start audit").click()
    expect(page).to_have_url(re.compile("job="))
    expect(page.locator(".tile .path")).to_have_text(["a.png"])
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_logged(page, console, "ERR_CONNECTION_REFUSED")


def test_keys_that_are_turned_on_under_an_open_tab_bring_the_key_form(stranger, console):
    page = stranger

    def as_if_there_were_no_keys(route):
        route.continue_(headers=route.request.headers | {"authorization": f"Bearer {ADMIN}"})

    page.route("**", as_if_there_were_no_keys)
    page.goto("/")
    upload(page, encode(picture()))
    with page.expect_response(lambda response: response.status == 401) as refused:
        page.unroute("**")  # from here on, the page's own poll may be refused before the click
        page.locator("a[href^='#banks']").first.dispatch_event("click")
    assert "basic" not in refused.value.all_headers().get("www-authenticate", "").lower()
    page.get_by_label("API key").fill(ADMIN)
    page.keyboard.press("Enter")
    expect(page.locator("article.named").first).to_be_visible()
    expect_logged(page, console, "401")


def test_a_request_that_is_not_repeated_speaks_of_the_past(page, console):
    page.get_by_role("link", name="Banks").click()
    lose_once(page, r"/concepts/0\?")
    page.get_by_label("Name of concept 0").fill("fin")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text(
        "That request got no answer from the server. Try it again."
    )
    expect_logged(page, console, "ERR_CONNECTION_REFUSED")
