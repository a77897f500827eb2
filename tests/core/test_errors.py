import pickle

from tokencx_core.errors import InvalidOption, error_with, option, per_front_end, spell


def test_each_front_end_spells_an_option_in_its_own_way():
    build = per_front_end(cli="`tokencx banks build`", python="`Explainer.fit`")
    error = InvalidOption(
        f"Lower {option('per_class')}, or {build} with {option('kind', 'place')}."
    )
    assert spell(error.message, "cli") == (
        "Lower --per-class, or `tokencx banks build` with --kind place."
    )
    assert str(error) == "Lower per_class=, or `Explainer.fit` with kind='place'."
    assert error.detail == """Lower 'per_class', or `tokencx banks build` with kind="place"."""
    assert error.options == ("per_class", "kind")
    assert spell(option("crops", False), "cli") == "--no-crops"
    assert spell(option("concepts", "a:1"), "cli", {"concepts": "--concept"}) == "--concept a:1"


def test_text_that_only_looks_like_an_option_stays_as_it_is():
    error = InvalidOption("There is no file '--per-class.jpg', 'seed' or top_k=.")
    assert str(error) == error.detail == spell(error.message, "cli") == error.message


def test_the_option_survives_another_process_and_a_server():
    error = InvalidOption(f"Lower {option('top_k')}.")
    from_server = error_with(error.code, error.detail, error.options)
    for copy in (pickle.loads(pickle.dumps(error)), from_server):  # noqa: S301
        assert isinstance(copy, InvalidOption)
        assert spell(copy.message, "cli") == "Lower --top-k."
