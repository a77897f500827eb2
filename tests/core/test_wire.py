import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from tokencx_core.broker import wire
from tokencx_core.errors import TokencxError, UnknownBank
from tokencx_core.tasks import Explained, Outcome, Task


@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_an_outcome_may_have_no_concepts_and_a_saliency_of_any_size(saliency):
    explained = Explained(3, np.float32(0.5), 1.25, saliency.T, None)
    back = wire.unpack(wire.pack(Outcome(((3, 0.5),), (explained,), ("é",), 1.0, 1)))
    assert (back.predictions, back.warnings) == (((3, 0.5),), ("é",))
    assert (back.explanations[0].probability, back.explanations[0].concepts) == (0.5, None)
    np.testing.assert_array_equal(back.explanations[0].saliency, saliency.T)


def test_an_error_keeps_its_type():
    back = wire.unpack(wire.pack(UnknownBank("No.")))
    assert (type(back), back.detail) == (UnknownBank, "No.")


def test_another_version_a_cut_message_and_an_unlisted_type_are_refused():
    packed = wire.pack(Task(np.zeros((4, 4, 3), np.uint8), "tiny"))
    for bad in (b"\1" + packed[1:], packed[:-1], b"", packed.replace(b"Task", b"Path")):
        with pytest.raises(TokencxError, match="cannot be read"):
            wire.unpack(bad)
