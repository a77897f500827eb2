from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencx_core.positions import positions_of
from tokencx_core.schemas.answer import Concept, Explanation, ScoredClass

KIT_FOX = ScoredClass(class_id=278, synset="n02119789", label="kit fox", probability=0.2, logit=8)


def fox(*concepts, **fields):
    """A concept is its name, or what it shows after a ~, and its contribution or None."""
    made = [
        Concept(
            id=at,
            name=name if name and name[0] != "~" else None,
            shows=name[1:] if name and name[0] == "~" else None,
            suggested_name="unchecked",
            score=1,
            share=0.5**at,
            heatmap=[[1]],
            peak={"patch_id": 0, "x": 0, "y": 0},
            exemplars_url=None,
            contribution=value,
        )
        for at, (name, value) in enumerate(concepts)
    ]
    values = [value for _, value in concepts if value is not None]
    plain = {"class_id": 277, "synset": "n02119022", "label": "red fox", "probability": 0.7}
    plain |= {"logit": 9, "concept_source": "bank", "bank": None, "explained_variance": 0.5}
    plain |= {"saliency": [[1]], "concepts": made, "joint_drop": sum(values) if values else None}
    return Explanation(**plain | fields)


@pytest.mark.parametrize(
    ("concepts", "said"),
    [
        (
            [("tail", 1.2), ("~face", 2.1), (None, 0.4)],
            "mostly the face (+2.1) and the tail (+1.2)",
        ),
        ([("face", 4), ("tail", 0.5)], "mostly the face (+4.0)"),
        ([("~ear", 1), ("The Ear", 1), (None, 1.5)], "mostly The Ear (+2.0) and concept 2 (+1.5)"),
        ([("a logo", 3), ("snow", -0.9)], "mostly a logo (+3.0), despite the snow (-0.9)"),
        ([(name, 1) for name in "xyzw"], "mostly the x (+1.0), the y (+1.0) and the z (+1.0)"),
        (
            [(name, 1) for name in "tuvwxyz"],
            "many things, led by the t (+1.0), the u (+1.0) and the v (+1.0)",
        ),
        ([("face", 0.04), ("tail", -0.09)], "nothing that was found contributes as much as 0.1"),
        ([("fur", 0), ("snow", -2)], "nothing speaks for it, and most against it the snow (-2.0)"),
        ([("face", None), (None, None)], "the face and concept 1 show most strongly"),
        ([("fur", None), ("~fur", None)], "the fur shows most strongly"),
    ],
)
def test_the_sentence_says_only_what_the_figures_bear_out(concepts, said):
    assert fox(*concepts).summary == f"red fox: {said}"


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"versus": KIT_FOX}, "red fox, not kit fox: mostly"),
        ({"versus": KIT_FOX, "logit": 7}, "red fox against the likelier kit fox: "),
        ({"versus": KIT_FOX, "label": "Kit Fox"}, "Kit Fox (class 277), not kit fox (class 278): "),
        ({"logit": None, "probability": None, "contributions_to": KIT_FOX}, "kit fox: mostly"),
        ({"logit": None, "probability": None, "joint_drop": None}, "this photo: the face shows"),
        ({"concept_source": None}, "red fox: this method gives a map, and no concepts"),
    ],
)
def test_the_sentence_names_what_was_explained(fields, start):
    assert fox(("face", 2), **fields).summary.startswith(start)


def test_a_regression_keeps_its_own_units():
    found = fox(("roof", 0.00412), ("door", 0.0001), probability=None, label="price")
    assert found.summary == "price: mostly the roof (+0.00412)"


def test_the_parts_mark_names_and_a_users_name_wins_over_what_a_region_shows():
    found = fox(("~face", 2), ("~tail", 0.5), ("~tail", 0.7))
    renamed = [found.concepts[0].model_copy(update={"name": "muzzle"}), *found.concepts[1:]]
    dumped = found.model_copy(update={"concepts": renamed}).model_dump()
    assert dumped["summary"] == "".join(part["text"] for part in dumped["summary_parts"])
    assert [tuple(part.values()) for part in dumped["summary_parts"] if part["concepts"]] == [
        ("muzzle", [0], False),
        ("tail", [1, 2], True),
    ]


def changed(found, at, **fields):
    concepts = [c.model_copy(update=fields) if c.id == at else c for c in found.concepts]
    return found.model_copy(update={"concepts": concepts})


def test_a_concept_with_no_word_is_given_by_its_number_and_position():
    found = changed(fox((None, 2), ("tail", 1)), 0, position="at the upper left")
    assert found.summary == "red fox: mostly concept 0 at the upper left (+2.0) and the tail (+1.0)"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ((None, None), "the tail shows most strongly"),
        ((3, 2), "mostly the tail (+2.0) and concept 0 (+3.0)"),
        ((3, 0.2), "mostly the tail (+0.2) and concept 0 (+3.0)"),
    ],
)
def test_a_faint_concept_does_not_lead_however_large_its_share(values, said):
    found = changed(fox(*zip((None, "tail"), values, strict=True)), 0, score=0.2)
    assert found.summary == f"red fox: {said}"
    assert [(group.title, group.faint) for group in found.groups] == [
        ("tail", False),
        ("concept 0", True),
    ]


@given(st.lists(st.tuples(st.sampled_from([None, "ear", "~ear", "~tail"]), st.floats(-9, 9))))
def test_every_figure_in_the_sentence_is_that_of_a_group(concepts):
    found = fox(*concepts)
    groups = {tuple(group.concepts): group for group in found.groups}
    assert sorted(k for ids in groups for k in ids) == list(range(len(concepts)))
    for part, after in pairwise(found.summary_parts):
        if part.concepts:
            total = sum(concepts[k][1] for k in part.concepts)
            assert groups[tuple(part.concepts)].contribution == pytest.approx(total)
            assert float(after.text.split("(")[1].split(")")[0]) == pytest.approx(total, abs=0.051)


@pytest.mark.parametrize(
    ("cells", "view", "said"),
    [
        (np.s_[:3, :3], (0, 0, 1, 1), "at the upper left"),
        (np.s_[5:9, 11:], (0, 0, 1, 1), "on the right"),
        (np.s_[5:9, 11:], (0.35, 0, 0.65, 1), "in the centre"),  # of the photo, not of its crop
        (np.s_[12:], (0, 0, 1, 1), "along the bottom"),
        (np.s_[::13, ::13], (0, 0, 1, 1), "in the corners"),
        (np.s_[:, ::13], (0, 0, 1, 1), "near the edges"),
        (np.s_[:], (0, 0, 1, 1), "in several places"),
        (np.s_[:0], (0, 0, 1, 1), None),
    ],
)
def test_a_position_describes_the_whole_region(cells, view, said):
    heatmap = np.zeros((14, 14), np.float32)
    heatmap[cells] = 1
    assert positions_of(heatmap[None], view) == [said]
