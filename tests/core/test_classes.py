import pytest

from tokencx_core.classes import imagenet_classes
from tokencx_core.errors import AmbiguousClass, UnknownClass

CLASSES = imagenet_classes()


@pytest.mark.parametrize(
    "name", [217, "217", " 217 ", "n02102040", "N02102040", "english_springer", "ENGLISH SPRINGER"]
)
def test_a_class_is_found_by_index_synset_or_label(name):
    assert CLASSES.resolve(name).class_id == 217


def test_an_alias_finds_its_class():
    assert CLASSES.resolve("Tinca tinca").label == "tench"


def test_the_thousand_synsets_are_in_imagenet_order_and_each_finds_itself():
    synsets = [info.synset for info in CLASSES]
    assert synsets == sorted(set(synsets))
    assert [CLASSES.resolve(synset).class_id for synset in synsets] == list(range(1000))


def test_a_label_of_two_classes_lists_both():
    with pytest.raises(AmbiguousClass, match=r"134.*517"):
        CLASSES.resolve("crane")


@pytest.mark.parametrize("name", [-1, 1000, "", "9" * 5000, "unicorn"], ids=lambda n: str(n)[:9])
def test_other_names_are_unknown(name):
    with pytest.raises(UnknownClass):
        CLASSES.resolve(name)


def test_a_typing_slip_gets_a_suggestion():
    with pytest.raises(UnknownClass, match="Did you mean 'parachute'"):
        CLASSES.resolve("parachut")


def test_search_matches_part_of_a_label_or_a_whole_index():
    assert 574 in [info.class_id for info in CLASSES.search("GOLF")]
    assert [info.label for info in CLASSES.search("701")] == ["parachute"]


def test_search_gives_whole_words_first_and_the_thing_itself_before_its_parts():
    def labels(query):
        return [info.label for info in CLASSES.search(query)]

    cats, cars = labels("cat"), labels(" Car")
    assert cats[:4] == ["tiger cat", "Persian cat", "Siamese cat", "Egyptian cat"]
    assert cats.index("tabby") < cats.index("catamaran") < cats.index("bullfrog")
    assert cars[:5] == ["freight car", "passenger car", "sports car", "car mirror", "car wheel"]
    assert labels("tiger")[0] == "tiger"
    assert labels("#217") == labels("n02102040") == ["English springer"]
    assert labels("(") == []


def test_classes_of_one_label_differ_in_their_aliases():
    assert len({(info.label.casefold(), info.aliases) for info in CLASSES}) == 1000
