"""The Python reference is current, and the docstrings that it is made from are complete."""

import inspect

import pytest

import tokencx
from tests import reference


def test_the_page_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run python -m tests.reference."


@pytest.mark.parametrize("function", [*reference.callables()], ids=lambda each: each.__qualname__)
def test_every_argument_is_in_the_signature_and_in_the_docstring(function):
    for each in inspect.signature(function).parameters.values():
        # The options of `submit` depend on its task.
        assert each.kind != each.VAR_KEYWORD or function is tokencx.Client.submit
        assert each.name == "self" or f"    {each.name}: " in function.__doc__
    assert ": None\n" not in function.__doc__ + "\n"


def test_both_clients_have_the_same_methods():
    blocking, awaited = map(reference.public_members, (tokencx.Client, tokencx.AsyncClient))
    assert set(blocking) ^ set(awaited) == {"close", "aclose"}
    assert "top_k" in inspect.signature(tokencx.AsyncClient.explain).parameters
