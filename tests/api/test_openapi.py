import json
import re
from pathlib import Path

import jsonschema_rs
import pytest

from tests.api.support import encode, picture
from tokencx_api.openapi import document
from tokencx_core.errors import TokencxError

COMMITTED = (Path(__file__).parents[2] / "openapi" / "openapi.json").read_text("utf-8")


def test_the_committed_description_is_current():
    assert json.loads(COMMITTED) == json.loads(document()), "run: python -m tokencx_api.openapi"


def test_the_reference_gives_the_cause_of_every_error():
    description = json.loads(document())["info"]["description"]
    causes = dict(re.findall(r"^\| \d{3} \| `(\w+)` \| (.+\.) \|$", description, re.M))
    assert {kind.code for kind in TokencxError.__subclasses__()} <= set(causes)


@pytest.mark.parametrize(
    ("method", "path", "query", "status"),
    [
        ("post", "/explain", "target=0&target=church&interventions=true", "200"),
        ("post", "/explain", "target=0", "200"),
        ("post", "/explain", "target=0&contributions=true&versus=runner-up", "200"),
        ("post", "/explain", "top_k=0", "4XX"),
        ("get", "/models", "", "200"),
        ("get", "/methods", "", "200"),
        ("get", "/banks", "", "200"),
        ("get", "/banks/{model}/classes", "", "200"),
        ("get", "/banks/{model}/classes/{id}", "", "200"),
    ],
)
def test_answers_fit_the_description(client, method, path, query, status):
    url = f"{path.format(model='tiny', id=0)}?{query}"
    response = client.request(method, url, content=encode(picture()))
    described = json.loads(COMMITTED)
    content = described["paths"][path][method]["responses"][status]["content"]
    schema = content[response.headers["content-type"]]["schema"]
    schema["components"] = described["components"]

    jsonschema_rs.validate(schema, response.json())
    assert not jsonschema_rs.is_valid(schema, {})


def test_the_workers_own_errors_add_no_code():
    """Codes are read from the direct subclasses, which must not depend on what was imported."""
    import tokencx_worker.features.audit.survey  # noqa: F401
    from tokencx_core import errors

    assert {kind.__module__ for kind in errors.TokencxError.__subclasses__()} == {errors.__name__}
