import asyncio
import io
import shutil

import pytest
from PIL import Image

from tests.api.support import StuckQueue, assert_problem, listening, serving
from tests.worker.features.audit.conftest import MODEL
from tokencx.client import AsyncClient, Client
from tokencx_api.app import create_app
from tokencx_core.errors import InvalidOption
from tokencx_worker.serving.embedded import EmbeddedQueue

URL = f"/audits/{MODEL}"


@pytest.mark.slow
def test_the_client_gets_the_commands_audit_and_its_files(settings, sets, audited, tmp_path):
    root = shutil.copytree(sets, tmp_path / "sets")
    (root / "empty").mkdir()
    settings = settings.model_copy(update={"image_roots": (root,)})
    app = create_app(settings, EmbeddedQueue(settings))
    with listening(app) as port, Client(url := f"127.0.0.1:{port}") as client:
        audit = client.audit("validation", MODEL, against="production", suggest_names=False)
        assert audit.suspects == audited[0].suspects
        crop = audit.suspects[0].crops[0]
        assert client.audit_file(audit, crop) == (audited[1] / crop).read_bytes()
        assert b"taken for" in client.audit_file(audit, "report.html")
        assert client.audit_file(audit, "predictions.csv").count(b"\n") == 65

        http, job, photo = client._http, f"/jobs/{audit.job}", audit.against.photos[0]
        assert http.get(f"{job}/report?format=json").content == http.get(f"{job}/audit").content
        Image.new("RGB", (50, 20)).save(root / "production" / photo.path)
        response = http.get(f"{job}/images/{photo.index}")
        assert Image.open(io.BytesIO(response.content)).size == (50, 20)
        assert response.headers["x-photo-changed"] == "true"
        for name in ("..%2Fjob.json", "tokencx-crops/suspect-99-0.jpg"):
            assert_problem(http.get(f"{job}/audit/files/{name}"), 404, "not_found", "no such file")

        async def failing():
            async with AsyncClient(url) as other:
                await other.audit("empty", MODEL)

        with pytest.raises(InvalidOption, match="holds no photos"):
            asyncio.run(failing())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"folder": ".."}, "TOKENCX_IMAGE_ROOTS"),
        ({"against": "nowhere"}, "TOKENCX_IMAGE_ROOTS"),
        ({"boxes": "../boxes.csv"}, "TOKENCX_IMAGE_ROOTS"),
        ({"bank": "absent"}, "no bank 'absent'"),
        ({"per_class": 0}, "per_class"),
    ],
)
def test_a_bad_request_is_refused_at_once(settings, sets, change, words):
    with serving(settings, StuckQueue(), image_roots=(sets,)) as client:
        response = client.post(URL, json={"folder": "validation"} | change)
        assert_problem(response, 422, "invalid_option", words)
        assert client.get("/jobs").json()["jobs"] == []
