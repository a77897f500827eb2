// An answer's pictures: the saliency, the strongest concept by patch, and each concept.

import { bar, h, percent } from "../dom.js";
import { paged } from "../parts/concepts.js";
import {
  conceptColour,
  conceptLabel,
  conceptName,
  heatLayer,
  inView,
  isCropped,
  overlay,
  patchLayer,
  strongestConcepts,
} from "../parts/maps.js";
import { EVERY_CLASS, link } from "../state.js";

const CARDS = 8; // at first, and with each click

const over = (answer, preview, alt, layer) =>
  overlay(h("img", { src: preview, alt }), inView(answer, layer));

export function overview(answer, preview, bank, method) {
  const [{ class_id, label, saliency, concepts, explained_variance }] = answer.explanations;
  const isForAll = class_id === EVERY_CLASS;
  const figure = (title, words, layer, key) =>
    h(
      "figure",
      over(answer, preview, isForAll ? title : `${title} for ${label}`, layer),
      h("figcaption", h("strong", title), " ", h("span.quiet", words), key),
    );
  const hasConcepts = concepts.length > 0;
  const ids = hasConcepts ? strongestConcepts(concepts, bank) : [];
  const named = concepts.filter(({ id, name }) => name && ids.flat().includes(id));
  const [whole, origin] = isForAll
    ? ["what the model saw", "where the leading concepts lie"]
    : ["the evidence", "where the evidence lies"];
  return h(
    "div.stack.overview",
    h(
      "h2",
      isForAll ? "Concepts in this photo" : `Why “${label}”`,
      hasConcepts &&
        h("span.quiet", ` The concepts reproduce ${percent(explained_variance)} of ${whole}.`),
    ),
    h(
      "div.figures",
      figure("Saliency", hasConcepts ? origin : method.description, heatLayer(saliency)),
      hasConcepts &&
        figure(
          "Strongest concept",
          "in each patch",
          patchLayer(ids),
          named.length > 0 && h("div.row.key", named.map(conceptLabel)),
        ),
    ),
    isCropped(answer) &&
      h("p.quiet.cropped", "The model crops: it did not see the pale parts of the photo."),
  );
}

function card(answer, preview, concept, strip) {
  const { id, score, share, heatmap } = concept;
  return h(
    "article.concept",
    h("h3", conceptLabel(concept)),
    over(answer, preview, `Map of ${conceptName(concept)}`, heatLayer(heatmap)),
    h(
      "p.row.spread.quiet",
      h("span", "Score ", h("strong", score.toFixed(2))),
      share !== undefined && h("span", "Share ", h("strong", percent(share))),
    ),
    bar(share ?? score, conceptColour(id)),
    strip,
  );
}

export function savedCards(answer, preview) {
  if (!answer.saved_concepts.length) return null;
  const meaning = " How much the photo, and each place in it, is like the examples: from 0 to 1.";
  return [
    h("h2", "Saved concepts", h("span.quiet", meaning)),
    h(
      "div.concepts",
      answer.saved_concepts.map((concept) => card(answer, preview, concept)),
    ),
  ];
}

export function conceptCards(answer, preview, exemplars) {
  const [{ concepts, bank, class_id }] = answer.explanations;
  if (!concepts.length) return null;
  const isLong = concepts.length > CARDS;
  const present = isLong ? concepts.filter(({ score }) => score > 0) : concepts;
  const cards = h("div.concepts");
  const draw = (concept) => card(answer, preview, concept, exemplars?.strip?.(concept.id));
  const more = paged(cards, present, draw, CARDS, "Show more concepts");
  const tally = ` ${present.length} of ${concepts.length} are active here. The strongest come first.`;
  return [
    h(
      "div.row.spread",
      h("h2", "Concepts", isLong && h("span.quiet", tally)),
      bank &&
        h(
          "a",
          { href: link("banks", { bank: bank.name, class: class_id }) },
          "Name these concepts",
        ),
    ),
    cards,
    more,
    exemplars?.remark,
  ];
}
