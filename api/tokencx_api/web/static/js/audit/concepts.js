// One class of a job that explained photos: how strongly each concept fires, and the photos sorted by one of them.

import { lines } from "../api.js";
import { bar, count, field, fill, h, note, openDialog, percent, select, table } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { layerOf } from "../parts/layers.js";
import { bankLink, conceptColour, conceptLabel, conceptName, suggestion } from "../parts/names.js";
import { state } from "../state.js";
import { jobPhoto, photoTile } from "./photos.js";
import { strength } from "./summary.js";

const PAGE = 24;
const ROWS = 8; // of a bank's concepts, beside the named ones, until all are asked for
const PRESENT = 0.5; // a saved concept's score, from which the photo counts as showing it
const ORDERS = [
  ["score -1", "Highest score first"],
  ["score 1", "Lowest score first"],
  ["share -1", "Largest share first"],
  ["share 1", "Smallest share first"],
  ["peak -1", "Highest peak first"], // finds a small mark, which hardly moves the score
];

const isSaved = ({ id }) => id === undefined;

/** `view` holds the sort as the address has it, and `remember` hears of each change. */
export function classReport(job, { explained, label, bank, concepts, photos }, view, remember) {
  const heading = h("h2", h("bdi", label), h("span.quiet", ` ${count(photos.length, "photo")}`));
  function tiles(sorted, concept) {
    const grid = h("div.gallery");
    const draw = (photo) => tile(job, explained, concept, photo);
    return [grid, paged(grid, sorted, draw, PAGE, "Show more photos")];
  }
  if (!concepts.length) {
    return [
      heading,
      note(
        "These photos have no concepts in common: the bank lacks the class, or the job's method gives none. Each shows its saliency.",
      ),
      tiles(photos),
    ];
  }
  const strengths = concepts.map((concept) => ({ ...concept, ...strength(photos, concept.at) }));
  const saved = strengths.filter(isSaved);
  const found = strengths.filter((each) => !isSaved(each)).sort((a, b) => b.share - a.share);
  // Among many, the largest shares are those of backgrounds, which are everywhere and never lead.
  if (found.length > ROWS) found.sort((a, b) => b.leads - a.leads);
  const gallery = h("div.stack");
  const by = select(
    [...saved, ...found].map((concept) => [concept.at, conceptName(concept)]),
    view.by ?? (saved[0] ?? found[0]).at,
    { onchange },
  );
  const order = select(ORDERS, view.order, { onchange });

  function onchange() {
    sort();
    remember({ by: by.value, order: order.value });
  }

  function sort() {
    const concept = concepts[by.value];
    const lacks = isSaved(concept) ? "share" : "peak";
    for (const option of order.options) option.disabled = option.value.startsWith(lacks);
    if (order.selectedOptions[0].disabled) order.selectedIndex = 0;
    const [measure, sign] = order.value.split(" ");
    const sorted = photos.toSorted((a, b) => sign * (a[measure][by.value] - b[measure][by.value]));
    fill(gallery, tiles(sorted, concept));
  }

  sort();
  return [
    h(
      "div.row.spread",
      heading,
      bank && state.models.includes(job.model) && bankLink(job.model, bank, explained),
    ),
    saved.length > 0 && savedTable(saved, photos),
    found.length > 0 && conceptTable(found, photos),
    h("div.row.ends", field("Sort photos by", by), field("Order", order)),
    gallery,
  ];
}

function savedTable(saved, photos) {
  const row = (concept) => [
    conceptLabel(concept),
    h("span.meter", concept.score.toFixed(2), bar(concept.score)),
    `${photos.filter(({ score }) => score[concept.at] >= PRESENT).length} of ${photos.length}`,
  ];
  return table(["Saved concept", "Mean score", `At least ${PRESENT} in`], saved.map(row));
}

function conceptTable(found, photos) {
  // Against the whole, each of many bars would be a sliver.
  const full = found.length > ROWS ? Math.max(...found.map(({ share }) => share)) || 1 : 1;
  const row = (concept) => [
    [conceptLabel(concept), suggestion(concept)],
    h("span.meter", percent(concept.share), bar(concept.share / full, conceptColour(concept.id))),
    concept.score.toFixed(2),
    `${concept.leads} of ${photos.length}`,
  ];
  const place = h("div.stack");
  function draw(isWhole) {
    const rows = found.filter(({ name }, at) => isWhole || name || at < ROWS).map(row);
    const words = isWhole ? "Show fewer concepts" : `Show all ${found.length} concepts`;
    fill(
      place,
      table(["Concept", "Mean share", "Mean score", "Top score in"], rows),
      found.length > ROWS &&
        h("button", { onclick: () => draw(!isWhole), "data-key": "rows" }, words),
    );
  }
  draw(false);
  return place;
}

function figuresOf(concept, { share, score, peak }) {
  const scored = `score ${score[concept.at].toFixed(2)}`;
  return isSaved(concept)
    ? `${scored}, peak ${peak[concept.at].toFixed(2)}`
    : `share ${percent(share[concept.at])}, ${scored}`;
}

/** A photo with the map of `concept`, or with none its saliency. */
function tile(job, classId, concept, photo) {
  const { index, path, probability } = photo;
  const likely = typeof probability === "number" && `probability ${percent(probability, 1)}`;
  const figures = concept ? figuresOf(concept, photo) : likely;

  async function layer(side) {
    const [answer] = await lines(job.results_url, { query: { offset: index, limit: 1 } });
    if (concept && isSaved(concept)) {
      const at = answer.saved_concepts.findIndex(({ name }) => name === concept.name);
      return layerOf(answer, { show: "saved", index: at, side });
    }
    const explanations = answer.explanations.filter(({ class_id }) => class_id === classId);
    const query = concept ? { show: "concept", index: concept.id } : { show: "saliency" };
    return layerOf({ ...answer, explanations }, { ...query, side });
  }

  const enlarge = () =>
    openDialog(
      path,
      h("div.figures", jobPhoto(job, index, 800), jobPhoto(job, index, 800, layer)),
      h(
        "p.quiet",
        concept && `${conceptName(concept)}: ${figures}. `,
        likely && `The class has a ${likely}.`,
      ),
    );
  return photoTile(jobPhoto(job, index, 320, layer), path, figures, enlarge);
}
