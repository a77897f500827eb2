"""The sentence that leads an explanation: contributions, versus and suggested names."""

import pytest
from playwright.sync_api import expect

from tests.labeling import own
from tests.web.marks import assert_on_the_mark
from tests.web.support import (
    MARKUP,
    Held,
    as_files,
    button,
    check_access,
    expect_logged,
    on_screen,
    upload,
    waiting_job,
)
from tokencx_api.routes.tasks import request_model
from tokencx_bank_store import BankStore
from tokencx_bank_store.suggestions import Suggestion, Suggestions
from tokencx_core.jobs.kinds import KINDS


def suggest_names(home):
    """The exemplars' names are not what the regions of the photo show."""
    bank = BankStore(home).open(own.OWN, "classes")
    names = {
        k: Suggestion(name=name, kind="part", confidence=0.8, labelled_by="a test")
        for k, name in enumerate(["fin", "eyes"])
    }
    Suggestions(home, "own", bank).write_names({0: names, 1: names})


@pytest.fixture
def page(own_page, tmp_path):
    suggest_names(tmp_path)
    return own_page


def test_the_pictures_come_first_and_then_one_measure_for_each_concept(page):
    held = Held(page, "contributions=true")
    upload(page, own.turned(), waits=False)
    sentence, measures = page.locator(".sentence h2"), page.locator(".concept .measure")
    expect(sentence).to_have_text(f"{own.FIRST}: the face and the tail show most strongly")
    expect(page.locator(".concept .layer")).to_have_count(2)
    expect(measures).to_have_text(["…", "…"])

    held.let_go()
    expect(sentence).to_have_text(f"{own.FIRST}: mostly the face (+2.1) and the tail (+1.2)")
    expect(measures).to_have_text(["+2.1", "+1.2"])
    expect(page.get_by_text("Each figure is a contribution")).to_contain_text("give +3.3")
    expect(page.locator(".result")).not_to_contain_text("eyes")  # no exemplar bears it out
    check_access(page)

    button(page, "Why not 1: twin?").click()
    expect(sentence).to_have_text(
        f"{own.FIRST}, not 1: twin: mostly the tail (+0.9), despite the face (-0.4)"
    )
    expect(measures).to_have_text(["+0.9", "-0.4"])
    button(page, f"Explain {own.FIRST} alone").click()
    expect(measures).to_have_text(["+2.1", "+1.2"])


def test_a_concept_with_no_word_has_a_place_and_a_large_map_and_no_saliency_misleads(page):
    upload(page, own.turned())
    expect(page.locator(".overview .note")).to_have_count(0)
    page.locator(".class > .choice").nth(1).click()
    expect(page.locator(".sentence h2")).to_have_text(
        "1: twin: mostly concept 0 at the lower left (+5.0)"
    )
    expect(page.locator(".sentence")).to_contain_text(f"The model predicts {own.FIRST}, and not")
    expect(page.locator(".overview .note")).to_contain_text("concept 1, but concept 0 mattered")
    card = page.locator(".concept").first
    expect(card).to_contain_text("at the lower left")
    small = card.locator(".overlay").bounding_box()
    card.locator(".map").click()
    large = page.get_by_role("dialog", name="Map of concept 0").locator(".overlay")
    assert on_screen(large).shape[1] > 2 * small["width"]


def test_the_users_own_name_wins_and_concepts_that_share_it_are_one_card(page):
    upload(page, own.turned())
    expect(page.locator(".sentence .suggested")).to_have_text(["face", "tail"])
    expect(page.locator(".concept")).to_contain_text(["model-labelled"] * 2)

    def name(concept):
        page.get_by_role("link", name="Name these concepts").click()
        page.get_by_label(f"Name of concept {concept}").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.get_by_text("Saved.")).to_be_visible()
        page.get_by_role("link", name="Explain", exact=True).click()

    name(0)
    expect(page.locator(".sentence .thing")).to_have_text(["face", MARKUP])
    expect(page.locator(".sentence .suggested")).to_have_text(["face"])
    name(1)
    expect(page.locator(".sentence h2")).to_have_text(f"{own.FIRST}: mostly the {MARKUP} (+3.3)")
    expect(page.locator(".concept .measure")).to_have_text(["+3.3"])
    expect(page.locator(".concept")).to_contain_text("the sum of concepts 1 and 0")
    expect(page.locator(".suggested")).to_have_count(0)


def test_a_suggestion_with_no_exemplars_is_checked_on_ones_own_photo_before_it_is_accepted(page):
    page.get_by_role("link", name="Banks").click()
    expect(page.locator("article.named .suggested")).to_have_text(["fin", "eyes"])
    accept = button(page, "Accept “eyes” for concept 1")
    expect(accept).to_have_count(0)
    page.get_by_label("To check a name").set_input_files(as_files({"a.png": own.turned()}))
    assert_on_the_mark(page.locator("article.named").nth(1).locator(".overlay"), own.RED)
    accept.click()
    expect(page.get_by_label("Name of concept 1")).to_have_value("eyes")
    expect(page.locator("article.named .suggested")).to_have_text(["fin"])


def test_shares_are_shown_and_explained_where_the_weighing_fails(page, console):
    page.route("**/explain?*contributions*", lambda route: route.fulfill(status=500))
    upload(page, own.turned())
    expect(page.locator(".concept .measure")).to_have_text(["63 %", "38 %"])
    expect(page.get_by_text("not how much it mattered")).to_be_visible()
    expect(page.get_by_text("could not be measured")).to_be_visible()
    expect_logged(page, console, "500")


def test_a_bank_starts_its_naming_job_and_shows_the_names_when_it_ends(own_page, tmp_path):
    page = own_page
    page.get_by_role("link", name="Banks").click()
    page.get_by_label("More words").fill("a weld, a scratch,")
    button(page, "Suggest names").dblclick()
    job, record = waiting_job(page, tmp_path)
    assert (record.kind, record.bank) == ("naming", "classes")
    assert record.options["words"] == ["a weld", "a scratch"]
    page.reload()
    expect(page.get_by_text("Naming queued")).to_be_visible()
    suggest_names(tmp_path)
    job.end("finished")
    expect(page.locator("article.named .suggested")).to_have_text(["fin", "eyes"])

    page.get_by_label("Folder", exact=True).fill("models")
    page.get_by_label("New bank's name").fill("named")
    page.get_by_label("Then suggest names").check()
    with page.expect_request("**/builds") as sent:
        button(page, "Start build").click()
    assert request_model(KINDS["build"])(**sent.value.post_data_json).suggest_names


@pytest.mark.parametrize(
    ("own_page", "figures", "words", "contrasts"),
    [
        ("sigmoid", ["70.0 %", "30.0 %"], "Each class is judged alone", 1),
        ("regression", ["0.7", "0.3"], "how much the concept raises the output", 0),
    ],
    indirect=["own_page"],
)
def test_other_heads_are_read_in_their_own_terms(own_page, figures, words, contrasts):
    upload(own_page, own.turned())
    expect(own_page.locator(".class .number")).to_have_text(figures)
    expect(own_page.get_by_text(words)).to_be_visible()
    expect(own_page.get_by_role("button", name=" vs ")).to_have_count(contrasts)
    expect(own_page.get_by_role("button", name="Why not")).to_have_count(0)
