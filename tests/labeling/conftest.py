import pytest

from tests.api.support import listening, make_bank
from tests.labeling.support import KnownQueue
from tokencx_api.app import create_app
from tokencx_bank_store import ConceptNames


@pytest.fixture
def name_concept(home, tiny):
    bank = make_bank(home, tiny, "first", rank=2)
    return lambda class_id, k, name: ConceptNames(home).give("tiny", bank, class_id, k, name)


@pytest.fixture
def queue(home, name_concept):
    name_concept(0, 1, "fins")
    return KnownQueue(home)


@pytest.fixture
def url(settings, queue):
    with listening(create_app(settings, queue)) as port:
        yield f"http://127.0.0.1:{port}"
