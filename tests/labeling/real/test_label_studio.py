"""A real Label Studio asks a real `tokencx serve` for predictions on real photos."""

import base64
import csv
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pytest
from PIL import Image

import tokencx
from tests.api.support import encode, wait_until
from tests.deploy.cluster import free_port
from tests.labeling import own
from tests.labeling.real.tools import TOOLS, needs, run_in, running
from tests.labeling.support import fill, overlap

pytestmark = needs("test-label-studio")

USER, PASSWORD, TOKEN, KEY = "t@example.com", "test-password-1", "ab" * 20, "test-key-" + "k" * 24
BIN = TOOLS / "label-studio/bin"
MIGRATED = TOOLS / "label-studio/migrated.sqlite3"  # saves later runs a minute
NO_OUTSIDE_CALLS = {
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}
DECODE = """
import numpy as np
from label_studio_sdk.converter.brush import decode_rle
from label_studio_sdk.label_interface import LabelInterface
config, prediction = given
errors = LabelInterface(config).validate_prediction(prediction, return_errors=True)
assert not errors, errors
found = [
    np.packbits(decode_rle(r["value"]["rle"])[3::4] > 0).tolist()
    for r in prediction["result"] if "rle" in r["value"]
]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("label-studio")


@pytest.fixture(scope="module")
def photos(data, folder):
    """Each file's true mask. The cat is off centre, so a wrong turn or scale misses it."""
    cat = Image.open(data / "pets/images/Egyptian_Mau_18.jpg")
    trimap = Image.open(data / "pets/trimaps/Egyptian_Mau_18.png")
    (folder / "photos").mkdir()
    truths = {}
    for name, size, corner in [("wide", (1300, 403), (780, 0)), ("turned", (700, 900), (0, 30))]:
        photo, truth = Image.new("RGB", size, "#8a8f86"), Image.new("L", size, 2)
        photo.paste(cat, corner)
        truth.paste(Image.fromarray(np.array(trimap)), corner)
        exif = Image.Exif()
        if name == "turned":
            photo, exif[0x0112] = photo.transpose(Image.Transpose.ROTATE_90), 6
        photo.save(folder / f"photos/{name}.jpg", quality=92, exif=exif)
        truths[name] = np.array(truth) != 2
    return truths


@pytest.fixture(scope="module")
def studio(folder, photos):
    port, database = free_port(), folder / "label_studio.sqlite3"
    if MIGRATED.exists():
        shutil.copy(MIGRATED, database)
    command = [BIN / "label-studio", "start", "--no-browser", "--internal-host", "127.0.0.1"]
    command += ["-p", port, "--username", USER, "--password", PASSWORD, "--user-token", TOKEN]
    env = {
        **NO_OUTSIDE_CALLS,
        "LABEL_STUDIO_BASE_DATA_DIR": str(folder),
        "ML_BLOCK_LOCAL_IP": "false",
        "SSRF_PROTECTION_ENABLED": "false",
        "LOCAL_FILES_SERVING_ENABLED": "true",
        "LOCAL_FILES_DOCUMENT_ROOT": str(folder),
    }
    headers = {"Authorization": f"Token {TOKEN}"}
    with (
        running([*command, "--enable-legacy-api-token"], port, folder / "studio.log", env),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=200) as api,
    ):
        if not MIGRATED.exists():
            with closing(sqlite3.connect(database)) as a, closing(sqlite3.connect(MIGRATED)) as b:
                a.backup(b)
        yield api


def post(studio, path, **arguments):
    response = studio.post(path, **arguments)
    assert response.is_success, response.text[:2000]
    return response.json() if response.content else None


@contextmanager
def serving(studio, folder, token):
    port = free_port()
    command = [sys.executable, "-m", "tokencx", "serve", "--port", port, "--models", "vit_b16_orig"]
    env = {
        "TOKENCX_HOME": str(folder / "home"),
        "TOKENCX_API_KEYS": KEY,
        "TOKENCX_LABEL_STUDIO_URL": str(studio.base_url),
        "TOKENCX_LABEL_STUDIO_TOKEN": token,
    }
    url, log = f"http://127.0.0.1:{port}", folder / f"tokencx-{port}.log"
    with running(command, port, log, env):
        wait_until(lambda: httpx.get(f"{url}/readyz", timeout=120).is_success)
        yield url
    assert token not in log.read_text()


@pytest.fixture(scope="module")
def backend(studio, folder):
    with serving(studio, folder, post(studio, "/api/token/")["token"]) as url:
        yield url


def printed_config(folder, *arguments):
    command = [sys.executable, "-m", "tokencx", "label-studio", "config", *arguments]
    return subprocess.check_output([*command, "--home", folder / "home"], text=True)


@pytest.fixture(scope="module")
def config(folder):
    shapes = [f"--shape={shape}" for shape in ("mask", "polygon", "box", "point")]
    return printed_config(folder, "Egyptian cat", "tench", *shapes)


def new_project(studio, config):
    return post(studio, "/api/projects/", json={"title": "pets", "label_config": config})["id"]


def upload(studio, project, name, content):
    post(studio, f"/api/projects/{project}/import", files={"file": (name, content)})


def tasks_of(studio, project):
    found = studio.get("/api/tasks/", params={"project": project, "fields": "all"}).json()["tasks"]
    return sorted(found, key=lambda task: task["id"])


def predict(studio, project, backend=None):
    if backend:
        auth = {"auth_method": "BASIC_AUTH", "basic_auth_user": "any", "basic_auth_pass": KEY}
        link = {"project": project, "title": "tokencx", "url": f"{backend}/label-studio", **auth}
        assert post(studio, "/api/ml/", json=link | {"is_interactive": True})["state"] == "CO"
    action = {"id": "retrieve_tasks_predictions", "project": project}
    everything = {"selectedItems": {"all": True, "excluded": []}}
    post(studio, "/api/dm/actions/", params=action, json=everything)
    return tasks_of(studio, project)


def brushes(config, prediction):
    first = prediction["result"][0]
    height, width = first["original_height"], first["original_width"]
    return [
        np.unpackbits(np.uint8(bits))[: height * width].reshape(height, width) > 0
        for bits in run_in("label-studio", DECODE, [config, prediction])
    ]


def assert_on_the_cat(pixels, truth):
    """Some evidence always falls on the blank ground, so mirror images are the yardstick."""
    mirrored = max(overlap(np.flip(pixels, axes), truth) for axes in (1, (0, 1)))
    assert overlap(pixels, truth) > max(0.5, 1.5 * mirrored)


def our_masks(backend, path, **options):
    with tokencx.Client(backend, api_key=KEY) as client:
        answer = client.explain(path, refine="edges")
    return [region.mask.to_array() for region in answer.regions(**options)]


@pytest.fixture(scope="module")
def uploaded(studio, backend, config, folder):
    project = new_project(studio, config)
    upload(studio, project, "wide.jpg", (folder / "photos/wide.jpg").read_bytes())
    upload(studio, project, "cut.jpg", (folder / "photos/wide.jpg").read_bytes()[:900])
    upload(studio, project, "turned.jpg", (folder / "photos/turned.jpg").read_bytes())
    return dict(zip(["wide", "cut", "turned"], predict(studio, project, backend), strict=True))


@pytest.mark.parametrize("name", ["wide", "turned"])
def test_every_kind_of_region_lies_on_the_cat(uploaded, photos, config, backend, folder, name):
    (prediction,), truth = uploaded[name]["predictions"], photos[name]
    height, width = truth.shape
    scale = np.array([width, height]) / 100
    values = {}
    for entry in prediction["result"]:
        values.setdefault(entry["type"], []).append(entry["value"])
        assert entry["value"][entry["type"]] == ["Egyptian cat"]

    brush = brushes(config, prediction)[0]  # the largest object comes first
    print(f"{name}: overlap with the true mask {overlap(brush, truth):.2f}")
    assert_on_the_cat(brush, truth)
    ours = our_masks(backend, folder / f"photos/{name}.jpg")[0]
    assert overlap(brush, ours) > 0.99  # the two answers come from different batches
    polygons = [value["points"] * scale for value in values["polygonlabels"]]
    assert_on_the_cat(fill(polygons, width, height), truth)
    box, point = values["rectanglelabels"][0], values["keypointlabels"][0]
    rows, columns = np.nonzero(brush)
    np.testing.assert_allclose(
        np.array([[box["x"], box["y"]], [box["width"], box["height"]]]) * scale,
        [[columns.min(), rows.min()], [np.ptp(columns) + 1, np.ptp(rows) + 1]],
        atol=0.01,
    )
    x, y = ([point["x"], point["y"]] * scale).astype(int)
    assert truth[y, x]
    assert len(values["choices"]) == 1


def test_a_bad_task_stays_open_and_the_others_are_not_asked_twice(studio, uploaded):
    again = predict(studio, uploaded["cut"]["project"])
    assert [len(task["predictions"]) for task in again] == [1, 0, 1]


def test_local_files_and_s3_resolve_with_a_legacy_token(studio, config, folder, photos):
    project, port = new_project(studio, config), free_port()
    local = {"project": project, "path": str(folder / "photos")}
    post(studio, "/api/storages/localfiles/", json=local)
    images = ["/data/local-files/?d=photos/turned.jpg"]
    s3, moto = f"http://127.0.0.1:{port}", [BIN / "moto_server", "-H", "127.0.0.1", "-p", port]
    with running(moto, port, folder / "s3.log", NO_OUTSIDE_CALLS):
        for bucket, presign in [("signed", True), ("proxied", False)]:
            httpx.put(f"{s3}/{bucket}").raise_for_status()
            photo = (folder / "photos/turned.jpg").read_bytes()
            httpx.put(f"{s3}/{bucket}/a cat.jpg", content=photo).raise_for_status()
            storage = {"project": project, "bucket": bucket, "presign": presign, "s3_endpoint": s3}
            keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
            post(studio, "/api/storages/s3/", json={**storage, **keys, "region_name": "us-east-1"})
            images.append(f"s3://{bucket}/a cat.jpg")
        post(studio, f"/api/projects/{project}/import", json=[{"image": url} for url in images])
        with serving(studio, folder, TOKEN) as url:
            tasks = predict(studio, project, url)
    assert [len(task["predictions"]) for task in tasks] == [1, 1, 1]
    for task in tasks:
        assert_on_the_cat(brushes(config, task["predictions"][0])[0], photos["turned"])


def test_an_exported_task_imports_with_our_mask_pixel_for_pixel(studio, backend, config, folder):
    project, path = new_project(studio, config), folder / "photos/turned.jpg"
    with tokencx.Client(backend, api_key=KEY) as client:
        upload(studio, project, "tasks.json", client.export(path, "label_studio"))
    (task,) = tasks_of(studio, project)
    np.testing.assert_array_equal(brushes(config, task["predictions"][0]), our_masks(backend, path))


@pytest.mark.parametrize(("model", "classes"), [("own", ["0", "1", "2"]), ("bare", [])])
def test_a_model_that_crops_imports_on_its_marks(studio, own_url, folder, model, classes):
    asked = {"model": model, "concepts": own.SAVED}
    flags = [f"--{name}={value}" for name, value in (asked | {"url": own_url}).items()]
    config = printed_config(folder, *classes, *flags)
    project = new_project(studio, config)
    with tokencx.Client(own_url) as client:
        exported = client.export(own.turned(), "label_studio", threshold=0.5, **asked)
    upload(studio, project, "tasks.json", exported)
    (task,) = tasks_of(studio, project)
    first, *_, last = brushes(config, task["predictions"][0])
    assert own.covers(first, own.RED)
    assert own.covers(last, own.GREEN)


@pytest.fixture(scope="module")
def concepts(studio, backend, folder, data):
    """A config of concepts, with a bare <Polygon> that takes its labels from <Labels>."""
    config = printed_config(folder, "English springer", "--regions=concepts")
    config = config.replace("BrushLabels", "Labels")
    config = config.replace("</View>", '<Polygon name="outline" toName="image"/></View>')
    project = new_project(studio, config)
    dog = Image.open(min((data / "val/n02102040").iterdir()))
    upload(studio, project, "dog.png", encode(dog))
    (task,) = predict(studio, project, backend)
    assert brushes(config, task["predictions"][0]) == []  # the SDK has accepted the prediction
    return task


SMART = """<View><Image name="image" value="$image" tokencx_refine="sam"/>
<BitmaskLabels name="mask" toName="image"><Label value="Egyptian cat"/></BitmaskLabels>
<EllipseLabels name="oval" toName="image"><Label value="Egyptian cat"/></EllipseLabels>
<KeyPointLabels name="click" toName="image" smart="true"><Label value="Toy"/></KeyPointLabels>
<BrushLabels name="brush" toName="image"><Label value="Toy"/></BrushLabels>
<Taxonomy name="kind" toName="image">
<Choice value="Animal"><Choice value="Egyptian cat"/></Choice></Taxonomy></View>"""


@pytest.fixture(scope="module")
def smart(studio, backend, folder, photos):
    """SAM's regions in the rarer controls, for a photo that the task itself holds."""
    project, photo = new_project(studio, SMART), (folder / "photos/wide.jpg").read_bytes()
    image = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    post(studio, f"/api/projects/{project}/import", json=[{"image": image}])
    (task,) = predict(studio, project, backend)
    return task


def test_bitmasks_ellipses_and_taxonomies_are_accepted(smart):
    (prediction,) = smart["predictions"]
    assert brushes(SMART, prediction) == []  # the SDK has accepted the prediction
    *regions, taxonomy = prediction["result"]
    assert {region["type"] for region in regions} == {"bitmasklabels", "ellipselabels"}
    assert taxonomy["value"] == {"taxonomy": [["Animal", "Egyptian cat"]]}


def test_a_click_on_the_cat_gives_its_mask_under_the_annotators_label(studio, smart, photos):
    truth = photos["wide"]
    (link,) = studio.get("/api/ml/", params={"project": smart["project"]}).json()
    y, x = np.argwhere(truth).mean(axis=0) * 100 / truth.shape
    click = {"type": "keypointlabels", "value": {"x": x, "y": y, "keypointlabels": ["Toy"]}}
    asked = {"task": smart["id"], "context": {"result": [click | {"is_positive": True}]}}
    found = post(studio, f"/api/ml/{link['id']}/interactive-annotating", json=asked)["data"]
    assert [entry["value"]["brushlabels"] for entry in found["result"]] == [["Toy"]]
    assert_on_the_cat(brushes(SMART, found)[0], truth)


@pytest.fixture(scope="module")
def ten(studio, backend, folder, data):
    """Photos of ten classes that the outlines were not tuned on, by their synsets."""
    with (data / "masks/masks.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file"])[1::22]
    project = new_project(studio, printed_config(folder, *(row["synset"] for row in rows)))
    for row in rows:
        upload(
            studio,
            project,
            f"{row['synset']}.png",
            encode(Image.open(data / "masks" / row["file"])),
        )
    tasks = zip(rows, predict(studio, project, backend), strict=True)
    return {row["synset"]: task for row, task in tasks if task["predictions"][0]["result"]}


def test_the_editor_shows_every_region(studio, uploaded, concepts, smart, ten):
    """Leaves screenshots in .tools/label-studio/."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    base = str(studio.base_url).rstrip("/")

    def stay_here(route):  # Label Studio's server would fetch its tips from GitHub
        url = route.request.url
        route.continue_() if url.startswith(base) and "heidi-tips" not in url else route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        # Tall, because the list of regions holds only the rows that are in view.
        page = browser.new_page(viewport={"width": 1800, "height": 1800}, service_workers="block")
        page.set_default_timeout(120_000)
        page.route("**/*", stay_here)
        page.goto(f"{base}/user/login/")
        page.fill("#email", USER)
        page.fill("#password", PASSWORD)
        with page.expect_navigation(wait_until="commit"):
            page.press("#password", "Enter")
        shown = {"wide": uploaded["wide"], "turned": uploaded["turned"], "concepts": concepts}
        for name, task in (shown | {"smart": smart} | ten).items():
            # With a link to the task, the list may load after it, and then empties the editor.
            page.goto(f"{base}/projects/{task['project']}/data")
            page.locator(f'img[src^="{task["data"]["image"][:100]}"]').click()
            regions = {r["id"] for r in task["predictions"][0]["result"] if "original_width" in r}
            assert regions
            try:
                listed = page.locator("[class*=outliner-item__title]")
                expect(listed).to_have_count(len(regions), timeout=60_000)
                page.wait_for_timeout(2000)
            finally:
                page.screenshot(path=TOOLS / f"label-studio/{name}.png")
        browser.close()
