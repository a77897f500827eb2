"""Decides what the PNG sheet says and shows. `sheet.py` lays it out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from PIL import Image

from tokencx_core.exports import overlays
from tokencx_core.regions import is_for_all
from tokencx_core.schemas.answer import ExplainAnswer, Explanation
from tokencx_core.schemas.options import PRESENT, STRONGEST_CONCEPTS
from tokencx_core.summaries import Group, group_concepts, signed, summarise

MOST_LARGE = 30  # tiles; more are drawn small, and with no crops
_MODEL_LABELLED = "*"


@dataclass(frozen=True)
class Tile:
    title: str
    note: str = ""
    layer: Callable[[overlays.Size], Image.Image] | None = None  # None shows the photo alone
    bar: float | None = None  # from -1 to 1
    colour: str | None = None  # of its group
    concept: tuple[int, int] | None = None  # the class and the id whose exemplars go under it


@dataclass(frozen=True)
class Section:
    title: str
    subtitle: str
    meaning: str  # of the figure under each tile
    tiles: list[Tile]


def sections(answer: ExplainAnswer, most: int | None) -> Iterator[Section]:
    """Yield one for each class, and one for the saved concepts. `most` is `max_concepts`."""
    for explanation in answer.explanations:
        words, groups = summarise(explanation), group_concepts(explanation)
        shown = _shown(explanation, groups, {piece.concepts for piece in words}, most)
        subtitle = _subtitle(answer, explanation)
        if (count := sum(len(group.concepts) for group in shown)) < len(explanation.concepts):
            which = "the leading" if len(shown) < len(groups) else "present:"
            subtitle += f"   |   {which} {count} of {len(explanation.concepts)} concepts"
        sentence = "".join(piece.text + _MODEL_LABELLED * piece.suggested for piece in words)
        title = _unless_predicted(answer, explanation) + sentence
        tiles = list(_tiles(answer, explanation, shown))
        yield Section(title, subtitle, _meaning(explanation), tiles)
    if answer.saved_concepts:
        tiles = [
            Tile(
                saved.name,
                f"score {saved.score:.2f}",
                partial(overlays.map_layer, answer, saved.heatmap, stretch=False),
                saved.score,
            )
            for saved in answer.saved_concepts
        ]
        meaning = "The score says how much the photo is like the examples, from 0 to 1."
        yield Section("Saved concepts", answer.model, meaning, tiles)


def notes(answer: ExplainAnswer, *, with_crops: bool) -> Iterator[str]:
    but = " but a saved concept's" if answer.saved_concepts else ""
    yield f"A region is tinted and outlined where its map is high. Each map{but} has its own scale."
    if with_crops:
        yield "The small pictures show the same concept in other photos."
    if any(g.title_from == "shows" for each in answer.explanations for g in group_concepts(each)):
        yield f"{_MODEL_LABELLED} Model-labelled: what the region shows, by a vote of concepts."
    if answer.predictions:
        likely = ", ".join(f"{p.label} {_percent(p.probability)}" for p in answer.predictions)
        yield f"Most likely: {likely}"
    if answer.outputs:
        values = ", ".join(f"{each.label} {each.value:.4g}" for each in answer.outputs[:10])
        yield f"Outputs: {values}. The maps show what raises an output."
    if answer.view != (0, 0, answer.image.width, answer.image.height):
        yield "The model crops: it did not see the pale parts of the photo."
    yield from (f"Warning: {warning}" for warning in answer.warnings)


def _unless_predicted(answer: ExplainAnswer, explanation: Explanation) -> str:
    """Return the words that open the heading of a class which the model did not choose."""
    own = explanation.contributions_to or explanation
    if own.probability is None or not answer.predictions:
        return ""
    if answer.activation == "sigmoid":
        return "" if own.probability > PRESENT else f"Not predicted ({_percent(own.probability)}). "
    if (top := answer.predictions[0]).class_id == own.class_id:
        return ""
    return f"The prediction is {top.label[:60]}. Evidence for "


def _shown(
    explanation: Explanation, groups: list[Group], mentioned: set[tuple[int, ...]], most: int | None
) -> list[Group]:
    """Return the groups that get a tile. Those in the sentence come first, for their figures."""
    most = most or (STRONGEST_CONCEPTS if is_for_all(explanation) else None)
    ranked = sorted(groups, key=lambda g: (g.concepts not in mentioned, -abs(g.value)))
    return [group for group in groups if group in ranked[:most]]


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
            f"Together they add {signed(explanation, explanation.joint_drop)}."
        )
    else:
        meaning = (
            "Each figure is the concept's share of all that the concepts find in this photo. "
            "To see how much each one mattered, ask for contributions."
        )
    if explanation.concepts[0].keep is not None:
        meaning += " Keep is what its region alone gives, and drop what is lost without it."
    return " ".join(filter(None, (meaning, explanation.saliency_note)))


def _tiles(answer: ExplainAnswer, explanation: Explanation, groups: list[Group]) -> Iterator[Tile]:
    if groups:
        measure = "share" if explanation.joint_drop is None else "contribution"
        overview = partial(overlays.overview_layer, answer, explanation)
        yield Tile("Concepts", f"tinted by {measure}", overview)
    yield Tile("Photo", f"{answer.image.width} x {answer.image.height}")
    origin = "where the evidence lies" if explanation.concepts else answer.method
    if is_for_all(explanation):
        origin = "the leading concepts"
    if explanation.saliency_note:
        origin = "not what mattered most"
    saliency = partial(overlays.map_layer, answer, explanation.saliency, stretch=True)
    if not groups:
        yield Tile("Saliency", origin, saliency)
        return
    largest = max(abs(group.value) for group in groups) or 1
    for group in groups:
        yield Tile(
            group.title + _MODEL_LABELLED * (group.title_from == "shows"),
            _note(explanation, group),
            partial(overlays.group_layer, answer, explanation, group),
            group.value / largest,
            overlays.group_colour(group),
            (explanation.class_id, group.concepts[0]) if explanation.bank else None,
        )
    yield Tile("Saliency", origin, saliency)


def _note(explanation: Explanation, group: Group) -> str:
    """Return the lines under a group's title: its figure, its concepts, and their interventions."""
    is_share = group.contribution is None
    figure = f"{group.share:.0%}" if is_share else signed(explanation, group.value)
    ids = " + ".join(map(str, sorted(group.concepts)))
    details = [f"concept{'s' * (len(group.concepts) > 1)} {ids}"] if group.title_from else []
    details += ["faint"] * group.faint
    lines = [figure + (f"  ({', '.join(details)})" if details else "")]
    for concept in explanation.concepts:
        if concept.id in group.concepts and concept.keep is not None:
            which = f"{concept.id}: " * (len(group.concepts) > 1)
            lines.append(f"{which}keep {concept.keep:.1f}, drop {concept.drop:.1f}")
    return "\n".join(lines)


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"
