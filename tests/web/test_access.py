import httpx
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.api.test_proxy import behind_nginx, needs_nginx
from tests.web.support import (
    ADMIN,
    READER,
    as_files,
    button,
    check_access,
    choose_class,
    expect_loaded,
    expect_logged,
    tab,
    upload,
)


def test_a_key_is_asked_for_and_a_readers_key_only_reads(stranger):
    page = stranger
    page.goto("/#banks")
    page.get_by_label("API key").fill("wrong ключ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key is not known.")
    check_access(page)
    page.get_by_label("API key").fill(READER)
    page.keyboard.press("Enter")
    expect(page.get_by_text("no exemplar pictures of the class that your key may")).to_be_visible()
    expect(page.get_by_text("Naming a concept needs an admin key.")).to_be_visible()
    expect(button(page, "Start build")).to_have_count(0)
    page.get_by_role("link", name="Explain", exact=True).click()
    upload(page, encode(picture()))
    choose_class(page, "tench")
    expect(page.get_by_role("link", name="these concepts")).to_have_text("See these concepts")
    button(page, "Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_no_photo_is_served_or_decoded_without_a_key(api):
    exemplar = api.get("/banks/tiny/classes/0/exemplars").json()["exemplars"][0]
    with httpx.Client(base_url=api.base_url) as keyless:
        assert keyless.get(exemplar["crop_url"]).status_code == 401
        assert keyless.get(exemplar["photo_url"]).status_code == 401
        assert keyless.get("/web/folders").status_code == 401
        assert keyless.post("/web/preview", content=encode(picture())).status_code == 401


def test_the_policy_lets_no_text_become_markup(page, console):
    write = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(write) == "TypeError"
    expect(button(page, "Choose photos")).to_be_visible()
    expect_logged(page, console, "TrustedHTML")


def test_the_reference_works_under_its_policy_and_leaves_the_work_in_its_tab(page):
    upload(page, encode(picture()))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="API").click()
    reference = opened.value
    reference.get_by_role("button", name="/healthz").first.click()
    reference.get_by_role("button", name="Try it out").click()
    reference.get_by_role("button", name="Execute").click()
    expect(reference.locator(".live-responses-table")).to_contain_text('"alive"')
    expect(page.locator(".concept").first).to_be_visible()


@needs_nginx
def test_the_page_works_under_a_proxys_prefix(browser, api, console, tmp_path):
    with behind_nginx(api.base_url.port, tmp_path) as url, tab(browser, url, console) as page:
        page.goto(f"{url}/")
        page.get_by_label("API key").fill(ADMIN)
        page.keyboard.press("Enter")
        button(page, "Cat").click()
        choose_class(page, "tench")
        expect_loaded(page.locator(".crop img").first)
        button(page, "Copy curl call").click()
        expect(page.locator(".exports pre")).to_contain_text(f"{url}/explain?")
        page.goto(f"{url}/#audit?task=explain")
        expect(button(page, "Start audit")).to_be_visible()
        page.get_by_label("Photos", exact=True).set_input_files(
            as_files({"a.png": encode(picture())})
        )
        button(page, "Start audit").click()
        expect(page.locator(".tile .layer")).to_have_count(1)
