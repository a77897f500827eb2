"""What the PNG sheet says and shows, apart from how it is laid out."""

from collections.abc import Iterator
from dataclasses import dataclass

from numpy.typing import ArrayLike

from tokencx_core.regions import is_for_all
from tokencx_core.schemas.answer import Concept, ExplainAnswer, Explanation
from tokencx_core.schemas.options import STRONGEST_CONCEPTS
from tokencx_core.summaries import concept_title, summarise

MOST_LARGE = 30  # tiles; more are drawn small, and with no crops
_SUGGESTED = "*"  # follows a model-labelled name


@dataclass(frozen=True)
class Tile:
    title: str
    note: str = ""
    values: ArrayLike | None = None  # the map; None: the photo alone
    bar: float | None = None  # from -1 to 1
    is_stretched: bool = False  # from 0 to 1, after upsampling
    concept: tuple[int, int] | None = None  # of a bank: the class, and the concept's id


@dataclass(frozen=True)
class Section:
    title: str
    subtitle: str
    meaning: str  # of the figure under each tile
    tiles: list[Tile]


def sections(answer: ExplainAnswer, most: int | None) -> Iterator[Section]:
    """One for each class, and one for the saved concepts. `most` is the option `max_concepts`."""
    for explanation in answer.explanations:
        concepts, subtitle = _shown(explanation, most), _subtitle(answer, explanation)
        if len(concepts) < len(explanation.concepts):
            subtitle += f"   |   the leading {len(concepts)} of {len(explanation.concepts)}"
        sentence = "".join(w.text + _SUGGESTED * w.suggested for w in summarise(explanation))
        tiles = list(_tiles(answer, explanation, concepts))
        yield Section(sentence, subtitle, _meaning(explanation), tiles)
    if answer.saved_concepts:
        tiles = [
            Tile(saved.name, f"score {saved.score:.2f}", saved.heatmap, saved.score)
            for saved in answer.saved_concepts
        ]
        meaning = "The score says how much the photo is like the examples, from 0 to 1."
        yield Section("Saved concepts", answer.model, meaning, tiles)


def notes(answer: ExplainAnswer, *, with_crops: bool) -> Iterator[str]:
    but = " but a saved concept's" if answer.saved_concepts else ""
    yield f"The photo stays bright where a map is high. Each map{but} has its own scale."
    if with_crops:
        yield "The small pictures show the same concept in other photos."
    if any(_is_suggested(c) for explanation in answer.explanations for c in explanation.concepts):
        yield f"{_SUGGESTED} Model-labelled: a suggested name, which may be wrong."
    if answer.predictions:
        likely = ", ".join(f"{p.label} {_percent(p.probability)}" for p in answer.predictions)
        yield f"Most likely: {likely}"
    if answer.outputs:
        values = ", ".join(f"{each.label} {each.value:.4g}" for each in answer.outputs[:10])
        yield f"Outputs: {values}. The maps show what raises an output."
    if answer.view != (0, 0, answer.image.width, answer.image.height):
        yield "The model crops: it did not see the pale parts of the photo."
    yield from (f"Warning: {warning}" for warning in answer.warnings)


def _measure(concept: Concept) -> float:
    """The one that the sentence goes by."""
    return concept.share if concept.contribution is None else concept.contribution


def _is_suggested(concept: Concept) -> bool:
    return bool(concept.suggested_name and not concept.name)


def _shown(explanation: Explanation, most: int | None) -> list[Concept]:
    """By falling measure. A few concepts are all drawn, even those that are absent."""
    concepts = explanation.concepts
    if most or len(concepts) > STRONGEST_CONCEPTS:
        most = most or (STRONGEST_CONCEPTS if is_for_all(explanation) else None)
        present = (concept for concept in concepts if concept.score > 0)
        concepts = sorted(present, key=lambda concept: -abs(_measure(concept)))[:most]
    return sorted(concepts, key=lambda concept: -_measure(concept))


def _subtitle(answer: ExplainAnswer, explanation: Explanation) -> str:
    parts = []
    for scored in (explanation.contributions_to or explanation, explanation.versus):
        if scored and scored.logit is not None:
            chance = scored.probability
            figure = f"{scored.logit:.4g}" if chance is None else _percent(chance)
            parts.append(f"{scored.label[:60]} {figure} (class {scored.class_id})")
    source = f"bank {explanation.bank.name}" if explanation.bank else "this photo's own concepts"
    parts.append(f"{answer.model}, {source if explanation.concept_source else answer.method}")
    return "   |   ".join(parts)


def _meaning(explanation: Explanation) -> str:
    if not explanation.concepts:
        return ""
    own = explanation.contributions_to or explanation
    score = "the output" if own.probability is None else "the class's score (its logit)"
    if explanation.versus:
        score = "the first class's lead over the second, in logits"
    if explanation.joint_drop is not None:
        meaning = (
            f"Each figure is how much the concept adds to {score}, measured by hiding it. "
            f"Together they add {_signed(explanation, explanation.joint_drop)}."
        )
    else:
        meaning = (
            "Each figure is the concept's share of all that the concepts find in this photo. "
            "To see how much each one mattered, ask for contributions."
        )
    if explanation.concepts[0].keep is not None:
        meaning += " Keep is what its region alone gives, and drop what is lost without it."
    return meaning


def _tiles(
    answer: ExplainAnswer, explanation: Explanation, concepts: list[Concept]
) -> Iterator[Tile]:
    yield Tile("Photo", f"{answer.image.width} x {answer.image.height}")
    origin = "where the evidence lies" if explanation.concepts else answer.method
    if is_for_all(explanation):
        origin = "the leading concepts"
    yield Tile("Saliency", origin, explanation.saliency, is_stretched=True)
    largest = max((abs(_measure(concept)) for concept in concepts), default=0) or 1
    for concept in concepts:
        if not concept.score:
            note = "not in this photo"
        elif concept.contribution is None:
            note = f"{concept.share:.0%}"
        else:
            note = _signed(explanation, concept.contribution)
        if concept.name or concept.suggested_name:
            note += f"  (concept {concept.id})"
        if concept.keep is not None:
            note += f"\nkeep {concept.keep:.1f}, drop {concept.drop:.1f}"
        title = concept_title(concept) + _SUGGESTED * _is_suggested(concept)
        place = (explanation.class_id, concept.id) if explanation.bank else None
        yield Tile(title, note, concept.heatmap, _measure(concept) / largest, concept=place)


def _signed(explanation: Explanation, value: float) -> str:
    """A regression has units of its own."""
    is_logit = (explanation.contributions_to or explanation).probability is not None
    return f"{round(value, 1) + 0:+.1f}" if is_logit else f"{value:+.3g}"


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"
