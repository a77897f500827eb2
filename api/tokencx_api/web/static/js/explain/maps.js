// An explanation's pictures: the saliency, the strongest concept by patch, and each concept.

import { bar, h, percent } from "../dom.js";
import {
  conceptColour,
  conceptLabel,
  conceptName,
  heatLayer,
  overlay,
  patchLayer,
  strongestConcepts,
} from "../parts/maps.js";
import { link } from "../state.js";

const over = (preview, alt, layer) => overlay(h("img", { src: preview, alt }), layer);

export function overview(
  { label, saliency, concepts, explained_variance },
  preview,
  recipe,
  method,
) {
  const figure = (title, words, layer, key) =>
    h(
      "figure",
      over(preview, `${title} for ${label}`, layer),
      h("figcaption", h("strong", title), " ", h("span.quiet", words), key),
    );
  const hasConcepts = concepts.length > 0;
  return h(
    "div.stack.overview",
    h(
      "h2",
      `Why “${label}”`,
      hasConcepts &&
        h("span.quiet", ` The concepts reproduce ${percent(explained_variance)} of the evidence.`),
    ),
    h(
      "div.figures",
      figure(
        "Saliency",
        hasConcepts ? "where the evidence lies" : method.description,
        heatLayer(saliency),
      ),
      hasConcepts &&
        figure(
          "Strongest concept",
          "in each patch",
          patchLayer(strongestConcepts(concepts, recipe)),
          concepts.some(({ name }) => name) &&
            h("div.row.key", concepts.filter(({ name }) => name).map(conceptLabel)),
        ),
    ),
  );
}

export function conceptCards({ concepts, bank, class_id }, preview, exemplars) {
  if (!concepts.length) return null;
  const card = (concept) =>
    h(
      "article.concept",
      h("h3", conceptLabel(concept)),
      over(preview, `Map of ${conceptName(concept)}`, heatLayer(concept.heatmap)),
      h(
        "p.row.spread.quiet",
        h("span", "Score ", h("strong", concept.score.toFixed(2))),
        h("span", "Share ", h("strong", percent(concept.share))),
      ),
      bar(concept.share, conceptColour(concept.id)),
      exemplars?.strip?.(concept.id),
    );
  return [
    h(
      "div.row.spread",
      h("h2", "Concepts"),
      bank &&
        h(
          "a",
          { href: link("banks", { bank: bank.name, class: class_id }) },
          "Name these concepts",
        ),
    ),
    h("div.concepts", concepts.map(card)),
    exemplars?.remark,
  ];
}
