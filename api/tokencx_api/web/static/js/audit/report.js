// One class of an audit: how strongly each concept fires, and the photos sorted by one of them.

import { lines } from "../api.js";
import { bar, count, field, fill, h, note, openDialog, percent, select, table } from "../dom.js";
import { conceptColour, conceptLabel, conceptName, heatLayer, overlay } from "../parts/maps.js";
import { picture } from "../parts/pictures.js";
import { link, state } from "../state.js";
import { strength } from "./summary.js";

const PAGE = 24;
const ORDERS = [
  ["score -1", "Highest score first"],
  ["score 1", "Lowest score first"],
  ["share -1", "Largest share first"],
  ["share 1", "Smallest share first"],
];

export function classReport(job, { id, label, bank, concepts, photos }) {
  const heading = h("h2", label, h("span.quiet", ` ${count(photos.length, "photo")}`));
  if (!concepts.length) {
    return [
      heading,
      note(
        "These photos have no concepts in common: the bank lacks the class, or the job's method gives none.",
      ),
    ];
  }
  const strengths = concepts
    .map((concept) => ({ ...concept, ...strength(photos, concept.id) }))
    .sort((a, b) => b.share - a.share);
  const [grid, more] = [
    h("div.gallery"),
    h("button", { onclick: () => extend() }, "Show more photos"),
  ];
  const by = select(
    strengths.map((concept) => [concept.id, conceptName(concept)]),
    strengths[0].id,
    { onchange: () => sort() },
  );
  const order = select(ORDERS, ORDERS[0][0], { onchange: () => sort() });
  let sorted;

  function sort() {
    const [measure, sign] = order.value.split(" ");
    sorted = photos.toSorted((a, b) => sign * (a[measure][by.value] - b[measure][by.value]));
    fill(grid);
    extend();
  }

  function extend() {
    const from = grid.childElementCount;
    grid.append(
      ...sorted.slice(from, from + PAGE).map((photo) => tile(job, id, Number(by.value), photo)),
    );
    more.hidden = grid.childElementCount === sorted.length;
  }

  sort();
  const row = (concept) => [
    conceptLabel(concept),
    h("span.meter", percent(concept.share), bar(concept.share, conceptColour(concept.id))),
    concept.score.toFixed(2),
    `${concept.leads} of ${photos.length}`,
  ];
  return [
    h(
      "div.row.spread",
      heading,
      job.model === state.model &&
        h("a", { href: link("banks", { bank, class: id }) }, "Name these concepts"),
    ),
    table(["Concept", "Mean share", "Mean score", "Top score in"], strengths.map(row)),
    h("div.row.ends", field("Sort photos by", by), field("Order", order)),
    grid,
    more,
  ];
}

function tile(job, classId, conceptId, { index, path, probability, share, score }) {
  const figures = `share ${percent(share[conceptId])}, score ${score[conceptId].toFixed(2)}`;

  function mapped(size) {
    const frame = overlay(picture(`jobs/${job.id}/images/${index}?size=${size}`, ""));
    lines(job.results_url, { query: { offset: index, limit: 1 } }).then(
      ([{ explanations }]) => {
        const { concepts } = explanations.find(({ class_id }) => class_id === classId);
        frame.append(heatLayer(concepts.find(({ id }) => id === conceptId).heatmap));
      },
      (error) => frame.append(h("span.missing", error.message)),
    );
    return frame;
  }

  const enlarge = () =>
    openDialog(
      path,
      h(
        "div.figures",
        overlay(picture(`jobs/${job.id}/images/${index}?size=800`, "The photo")),
        mapped(800),
      ),
      h(
        "p.quiet",
        `Concept ${conceptId}: ${figures}. The class has a probability of ${percent(probability, 1)}.`,
      ),
    );
  return h(
    "button.tile",
    { onclick: enlarge, title: path },
    h("span.frame", mapped(320)),
    h("bdi.file", path),
    h("span.quiet", figures),
  );
}
