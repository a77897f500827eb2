import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.support import make_bank
from tests.deploy.cluster import ROOT, Cluster, class_photos, job_when, submitted

# Real names for most cases, so that they reach past the 404. The API refuses much that a schema
# cannot rule out, such as bytes that are no image, and it takes more than the schema lists.
CONFIG = """
[checks]
positive_data_acceptance.enabled = false
negative_data_rejection.enabled = false
use_after_free.enabled = false  # DELETE cancels a job, which can still be read

[parameters]
"path.model" = "tiny"

[[operations]]
include-path-regex = "/classes/"
parameters = {{ "path.id" = "0" }}

[[operations]]
include-path-regex = "^/jobs/.*/"
parameters = {{ "path.id" = "{job}" }}
"""


@pytest.mark.slow
def test_generated_requests_get_answers_that_fit_the_description(
    home, tiny, redis_server, tmp_path
):
    """There is no build worker, since the dozens of accepted long tasks would take minutes."""
    make_bank(home, tiny, "first")
    photos = class_photos(tmp_path / "photos", 1, 2)
    settings = {"api_keys": "admin:key", "image_roots": photos, "max_jobs": 10_000}
    with Cluster(home, redis_server.url, **settings) as cluster:
        cluster.start("worker", faults=True)
        server = cluster.ready(cluster.api(faults=True))
        server.http.auth = ("", "key")
        job = job_when(server.http, submitted(server.http.post("/jobs?folder=.")))
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(job=job["id"]))
        flags = "--seed 1 --max-examples 15 --phases coverage,fuzzing --generation-database none"
        run = subprocess.run(
            [
                Path(sys.executable).with_name("schemathesis"),
                *("run", ROOT / "openapi/openapi.json", "--url", str(server.http.base_url)),
                *("--header", "Authorization: Bearer key", "--suppress-health-check", "all"),
                *("--request-timeout", "120", *flags.split()),
            ],
            cwd=tmp_path,
            env=os.environ | {"NO_COLOR": "1"},
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0, run.stdout + run.stderr
