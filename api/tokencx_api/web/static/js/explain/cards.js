// The cards of an answer: one for each group of concepts, and one for each saved concept.

import { bar, fill, h, latest, openDialog, quiet } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { layerOf } from "../parts/layers.js";
import {
  badge,
  bankLink,
  conceptColour,
  conceptLabel,
  giveName,
  numbered,
  suggestion,
} from "../parts/names.js";
import { measureOf } from "./measures.js";

export const CARDS = 8; // at first, and with each click
const [SMALL, LARGE] = [320, 960]; // the longer side of a layer, in pixels

/** A card's map, which a click enlarges. `over` puts a layer on the photo. */
function mapButton(title, answer, query, over) {
  const map = (side) => over(`Map of ${title}`, layerOf(answer, { ...query, side }));
  const onclick = () => openDialog(`Map of ${title}`, map(LARGE));
  return h("button.map", { onclick, "data-key": `map ${title}` }, map(SMALL));
}

export function groupCards(over, { bank, exemplars, renaming, onRenamed }) {
  const element = h("div.stack");
  const drawn = new Map(); // each group's map and exemplars, which contributions do not change

  // A name changes the groups and the sentence, so the photo is explained again.
  const accept = latest(renaming, async (_, classId, concept, name) => {
    try {
      await giveName(bank, classId, concept, name);
      fill(renaming);
    } finally {
      onRenamed();
    }
  });

  /** A suggested name tells what the exemplars show, so it stands only beside their pictures. */
  function exemplarsOf({ class_id, concepts }, id, isOneOfSeveral) {
    const concept = concepts.find((each) => each.id === id);
    if (!exemplars?.hasPictures?.(id)) return exemplars?.strip?.(id);
    return [
      isOneOfSeveral && quiet(`Exemplars of concept ${id}`),
      exemplars.strip(id),
      suggestion(concept, (name) => accept(class_id, concept, name)),
    ];
  }

  function card(answer, group, measure) {
    const [explanation] = answer.explanations;
    const { title, title_from, concepts: ids, position, faint } = group;
    if (!drawn.has(title)) {
      const query = { show: "group", index: explanation.groups.indexOf(group) };
      drawn.set(title, [
        mapButton(title, answer, query, over),
        ids.map((id) => exemplarsOf(explanation, id, ids.length > 1)),
      ]);
    }
    const [map, strips] = drawn.get(title);
    const facts = [
      title_from === "shows" && "model-labelled",
      ids.length > 1 && `the sum of ${numbered(ids)}`,
      position,
      faint && "faint",
    ];
    const colour = measure.isAgainst(group) ? "var(--edge)" : conceptColour(ids[0]);
    return h(
      "article.concept",
      map,
      h(
        "h3.concept-label",
        ids.map((id) => badge(id, ids[0])),
        h(title_from === "shows" ? "bdi.suggested" : "bdi", title),
      ),
      h("div.measured", bar(measure.part(group), colour), h("strong.measure", measure.text(group))),
      quiet(facts.filter(Boolean).join(", ")),
      strips,
    );
  }

  function show(answer, isWeighing) {
    const [explanation] = answer.explanations;
    const { groups, concepts, summary_parts, class_id } = explanation;
    const measure = measureOf(explanation, isWeighing);
    // Every figure of the sentence stands on a card, though a negative one ranks last.
    const isMentioned = (group) =>
      summary_parts.some((part) => part.concepts[0] === group.concepts[0]);
    const unmentioned = groups.filter((group) => !isMentioned(group));
    const later = unmentioned.slice(CARDS - (groups.length - unmentioned.length));
    const ordered = [...groups.filter((group) => !later.includes(group)), ...later];
    const present = concepts.filter(({ score }) => score > 0).length;
    const tally = ` ${present} of ${concepts.length} are present in this photo.`;
    const first = Math.max(element.querySelectorAll(".concept").length, CARDS);
    const grid = h("div.concepts", { "data-count": groups.length });
    const focused = element.contains(document.activeElement) && document.activeElement;
    const draw = (group) => card(answer, group, measure);
    fill(
      element,
      h(
        "div.row.spread",
        h("h2", "Concepts", present < concepts.length && h("span.quiet", tally)),
        explanation.bank && bankLink(answer.model, explanation.bank, class_id),
      ),
      quiet(measure.meaning),
      grid,
      paged(grid, ordered, draw, CARDS, "Show more concepts", first),
      exemplars?.remark,
    );
    if (focused?.isConnected) focused.focus({ preventScroll: true }); // it has only moved
  }
  return { element, show };
}

export function savedCards(answer, over) {
  if (!answer.saved_concepts.length) return null;
  const card = (concept, index) =>
    h(
      "article.concept",
      mapButton(concept.name, answer, { show: "saved", index }, over),
      h("h3", conceptLabel(concept)),
      h("div.measured", bar(concept.score), h("strong", concept.score.toFixed(2))),
    );
  return [
    h("h2", "Saved concepts"),
    quiet("The score, from 0 to 1, says how much the photo is like the concept's examples."),
    h("div.concepts", answer.saved_concepts.map(card)),
  ];
}
