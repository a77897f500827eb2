"""One real server, with keys, and one Chromium. Every test also checks the console."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.support import listening, make_bank
from tests.deploy.cluster import class_photos
from tests.labeling.own import OWN, furnish, install
from tests.web.marks import WeighingQueue
from tests.web.support import ADMIN, MARKUP, PATIENCE, READER, real_server, tab
from tokencx_api.app import create_app
from tokencx_core.settings import Settings
from tokencx_worker.features.build.build import BuildPlan, build_bank

# With no GPU, Chromium would emulate one. It would also render its own toolbar for each context.
LEAN = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,"
    "SpareRendererForSitePerProcess",
]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """It holds the shared server's `home`, and its image `root`."""
    return tmp_path_factory.mktemp("web").resolve()


@pytest.fixture(scope="session")
def shared_settings(home_template, folder, tiny):
    """`built` is active, and its photos have gone. `bare` has no crops."""
    home = shutil.copytree(home_template, folder / "home")
    photos = class_photos(folder / "root" / "photos", 2, 3)
    (photos / "0" / "0.jpg").rename(photos / "0" / f"{MARKUP}.jpg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Settings.model_config, "env_prefix", "NO_AMBIENT_SETTINGS_")
        keys, roots = f"admin:{ADMIN},{READER}", (photos.parent,)
        settings = Settings(
            home=home, models=("tiny",), device="cpu", api_keys=keys, image_roots=roots
        )
    gone = shutil.copytree(photos, folder / "gone")
    for class_id, label in enumerate(["tench", "goldfish"]):  # names that the root lacks
        (gone / str(class_id)).rename(gone / label)
    build_bank(settings, BuildPlan(gone, "tiny", "built", rank=3, activate=True))
    shutil.rmtree(gone)
    make_bank(home, tiny, "bare", rank=2, activate=False)
    (photos / "1" / "broken.jpg").write_bytes(b"not a photo")
    return settings


@pytest.fixture(scope="package")
def api(shared_settings):
    with real_server(shared_settings) as client:
        yield client


@pytest.fixture(scope="package")  # Playwright's event loop must not outlive these tests
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Chromium is not on PATH; `make test` installs it"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=LEAN)


@pytest.fixture
def console():
    """Errors, and requests to other hosts. A test removes those that it expects."""
    messages = []
    yield messages
    assert messages == []


@pytest.fixture
def stranger(browser, api, console):
    """A tab that has no key yet. A test that fails leaves no other bank active for the next."""
    with tab(browser, str(api.base_url).rstrip("/"), console) as page:
        yield page
    api.put("/banks/tiny/active", json={"bank": "built"}).raise_for_status()


@pytest.fixture
def own_page(browser, console, tmp_path, request):
    """The page of a server that has the models `own` and `bare`, and no build worker.

    A parameter is the head of `own`.
    """
    furnish(tmp_path)
    install(tmp_path, OWN.model_copy(update={"head": getattr(request, "param", None)}))
    settings = Settings(home=tmp_path, image_roots=(tmp_path,))
    with (
        listening(create_app(settings, WeighingQueue(tmp_path))) as port,
        tab(browser, f"http://127.0.0.1:{port}", console) as page,
    ):
        page.goto("/")
        yield page


@pytest.fixture
def page(stranger):
    stranger.add_init_script(f"sessionStorage.setItem('tokencx-key', '{ADMIN}')")
    stranger.goto("/")
    return stranger
