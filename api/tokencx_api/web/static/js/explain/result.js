// An answer for people: its sentence, where the concepts lie, and a card for each.

import { bar, fill, h, latest, quiet } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { heatLayer, partsLayer } from "../parts/layers.js";
import { inView, isCropped, overlay } from "../parts/maps.js";
import {
  bankLink,
  conceptColour,
  conceptLabel,
  conceptName,
  giveName,
  isSuggested,
  suggestion,
} from "../parts/names.js";
import { EVERY_CLASS } from "../state.js";
import { measureOf } from "./measures.js";

export const CARDS = 8; // at first, and with each click

/** The parts of a panel that show `answer`. `show` draws the words anew, and keeps the pictures. */
export function resultParts(answer, { preview, bank, method, exemplars }) {
  const over = (alt, layer) => overlay(h("img", { src: preview, alt }), inView(answer, layer));
  let [explanation] = answer.explanations;
  let isWeighing = false;
  const { class_id, concepts, saliency } = explanation;
  const [sentence, key, cards] = [h("div.sentence"), h("div.row.key"), h("div.stack")];
  const problems = h("div");
  const parts = concepts.length > 0 && partsLayer(concepts, bank);
  const drawn = new Map(); // each concept's map and exemplars

  const accept = latest(problems, async (_, id, name) => {
    const given = await giveName(bank, class_id, id, name);
    explanation.concepts.find((concept) => concept.id === id).name = given;
    for (const part of explanation.summary_parts)
      if (part.concepts.includes(id)) part.suggested = false;
    fill(problems);
    show(explanation, isWeighing);
    cards.querySelector(`[data-key="concept ${id}"]`)?.focus({ preventScroll: true });
  });

  function card(concept, measure) {
    const { id, heatmap } = concept;
    if (!drawn.has(id))
      drawn.set(id, [over(`Map of concept ${id}`, heatLayer(heatmap, id)), exemplars?.strip?.(id)]);
    const [map, strip] = drawn.get(id);
    return h(
      "article.concept",
      { tabindex: -1, "data-key": `concept ${id}` },
      map,
      h("h3", conceptLabel(concept)),
      h(
        "div.measured",
        bar(measure.part(concept), measure.isAgainst(concept) ? "var(--edge)" : conceptColour(id)),
        h("strong.measure", measure.text(concept)),
      ),
      suggestion(concept, (name) => accept(id, name)),
      strip,
    );
  }

  function drawCards() {
    const measure = measureOf(explanation, isWeighing);
    const isLong = concepts.length > CARDS;
    const present = measure.sorted.filter(({ score }) => score > 0 || !isLong);
    const tally = ` ${present.length} of ${concepts.length} are active here.`;
    const [grid, first] = [h("div.concepts"), cards.querySelectorAll(".concept").length || CARDS];
    const focused = cards.contains(document.activeElement) && document.activeElement;
    grid.dataset.count = present.length;
    const draw = (concept) => card(concept, measure);
    fill(
      cards,
      h(
        "div.row.spread",
        h("h2", "Concepts", isLong && h("span.quiet", tally)),
        explanation.bank && bankLink(explanation.bank, class_id),
      ),
      quiet(measure.meaning),
      grid,
      paged(grid, present, draw, CARDS, "Show more concepts", first),
      problems,
      exemplars?.remark,
    );
    if (focused?.isConnected) focused.focus({ preventScroll: true }); // a crop, which has moved
  }

  function show(newer, weighing) {
    [explanation, isWeighing] = [newer, weighing];
    fill(sentence, sentenceOf(explanation));
    if (!parts) return;
    const isKeyed = (each) => (each.name || isSuggested(each)) && parts.ids.includes(each.id);
    fill(key, explanation.concepts.filter(isKeyed).map(conceptLabel));
    drawCards();
  }

  const figure = (title, words, layer, ...more) =>
    h(
      "figure",
      over(title, layer),
      h("figcaption", h("strong", title), " ", h("span.quiet", words), more),
    );
  const origin = `where the ${class_id === EVERY_CLASS ? "leading concepts lie" : "evidence lies"}`;
  const overview = h(
    "div.stack.overview",
    h(
      "div.figures",
      parts && figure("Strongest concept", "in each place", parts.layer, key),
      figure("Saliency", parts ? origin : method.description, heatLayer(saliency)),
    ),
    isCropped(answer) &&
      h("p.quiet.cropped", "The model crops: it did not see the pale parts of the photo."),
  );
  return { sentence, overview, saved: savedCards(answer, over), cards, show };
}

function sentenceOf({ summary_parts: parts }) {
  const marked = ({ text, concepts: [id], suggested }) =>
    id === undefined
      ? text
      : h(`bdi.thing${suggested ? ".suggested" : ""}`, { style: underline(id) }, text);
  const underline = (id) => ({ "--colour": conceptColour(id) });
  return [
    h("h2", parts.map(marked)),
    parts.some(({ suggested }) => suggested) &&
      quiet("Names in italics are model-labelled, and may be wrong."),
  ];
}

function savedCards({ saved_concepts }, over) {
  if (!saved_concepts.length) return null;
  const card = (concept) =>
    h(
      "article.concept",
      over(`Map of ${conceptName(concept)}`, heatLayer(concept.heatmap)),
      h("h3", conceptLabel(concept)),
      h("div.measured", bar(concept.score), h("strong", concept.score.toFixed(2))),
    );
  return [
    h("h2", "Saved concepts"),
    quiet("How much the photo, and each place in it, is like the examples: from 0 to 1."),
    h("div.concepts", saved_concepts.map(card)),
  ];
}
