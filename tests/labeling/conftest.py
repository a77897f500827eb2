import pytest

from tests.api.support import listening, make_bank
from tests.labeling.own import MarkQueue, furnish
from tests.labeling.support import KnownQueue
from tokencx_api.app import create_app
from tokencx_bank_store import ConceptNames
from tokencx_core.settings import Settings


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


@pytest.fixture
def marks(tmp_path):
    """The worker of the models `own` and `bare`, in a home of their own."""
    furnish(tmp_path / "own")
    return MarkQueue(tmp_path / "own")


@pytest.fixture
def own_url(marks):
    with listening(create_app(Settings(home=marks.home), marks)) as port:
        yield f"http://127.0.0.1:{port}"
