"""Opens the files that a released commit stored, each in the folder of that commit's name.

The tests go through the command line and HTTP, so that they outlive any move of private code.
When one fails, mend the code or add a migration: the stored files never change.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

NEUTRAL = "/srv/examples"  # where the examples say that they lie
# What depends on the moment or the settings, and sentences for people.
UNPINNED = {"timings_ms", "expires_at", "warnings", "detail", "stamp"}


class Examples:
    def __init__(self, commit):
        self.folder = Path(__file__).parent / commit
        self.stored = self.folder / "stored"
        self.expected = json.loads((self.folder / "expected.json").read_bytes())

    def restore(self, folder):
        """Copy the examples, and return the environment of a user who has them there."""
        shutil.copytree(self.stored, folder, dirs_exist_ok=True)
        for empty in self.expected["empty folders"]:
            (folder / empty).mkdir(parents=True, exist_ok=True)  # git keeps none
        for job in folder.glob("home/jobs/*/job.json"):
            job.write_text(job.read_text("utf-8").replace(NEUTRAL, folder.as_posix()), "utf-8")
        return {
            "TOKENCX_HOME": str(folder / "home"),
            "TOKENCX_IMAGE_ROOTS": str(folder / "photos"),
            "TOKENCX_DEVICE": "cpu",
            "TOKENCX_PRECISION": "exact",
            "TOKENCX_JOB_RETENTION": "1e10",
        }


def asker(http, folder, photo):
    """A function from a URL to its answer as `expected.json` holds it: JSON, or else a checksum."""

    def ask(url):
        is_post = url.startswith("/explain")
        response = http.post(url, content=photo.read_bytes()) if is_post else http.get(url)
        assert response.status_code == 200, response.text
        text, kind = response.text.replace(str(folder), NEUTRAL), response.headers["content-type"]
        if "ndjson" in kind:
            return [json.loads(line) for line in text.splitlines()]
        return json.loads(text) if "json" in kind else hashlib.sha256(response.content).hexdigest()

    ask.http = http
    return ask


def assert_holds(now, was, place=""):
    """`now` has all that `was` has. Numbers may differ as they do between processors."""
    if isinstance(was, dict):
        # An explanation's sentence is not stored: it is written anew from the other fields.
        sentence = {"summary", "summary_parts"} if "summary_parts" in was else set()
        assert sentence <= now.keys(), place
        for key in was.keys() - UNPINNED - sentence:
            assert key in now, f"{place}.{key} is gone"
            assert_holds(now[key], was[key], f"{place}.{key}")
    elif isinstance(was, list):
        assert len(now) == len(was), place
        for at, (new, old) in enumerate(zip(now, was, strict=True)):
            assert_holds(new, old, f"{place}[{at}]")
    else:
        assert now == (pytest.approx(was, 2e-3, 2e-3) if isinstance(was, float) else was), place
