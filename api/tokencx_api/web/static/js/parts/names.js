// Concepts and classes in words. A concept has a colour, a number, and its own or a suggested name.

import { json } from "../api.js";
import { h, percent } from "../dom.js";
import { link, state } from "../state.js";

// Okabe and Ito's colours, in the order of the server's layers (`exports/overlays.py`).
const COLOURS = [
  "#e69f00",
  "#56b4e9",
  "#009e73",
  "#cc79a7",
  "#f0e442",
  "#0072b2",
  "#d55e00",
  "#999999",
];

export const conceptColour = (id) => COLOURS[id % COLOURS.length];
export const isSuggested = ({ name, suggested_name }) => Boolean(suggested_name && !name);
export const numbered = (ids) =>
  `${ids.length > 1 ? "concepts" : "concept"} ${new Intl.ListFormat("en-GB").format(ids.map(String))}`;

/** For places that hold only text. The number tells concepts of the same name apart. */
export function conceptName(concept) {
  const { id, name, suggested_name } = concept;
  if (id === undefined) return name;
  if (isSuggested(concept)) return `Concept ${id} (model-labelled: ${suggested_name})`;
  return name ? `Concept ${id}: ${name}` : `Concept ${id}`;
}

/** A concept's number in its colour, or in that of the concept that leads its group. */
export const badge = (id, leader = id) =>
  h("span.badge", { style: { "--colour": conceptColour(leader) }, "aria-hidden": true }, id);

/** A concept's number and the user's name for it. A saved concept has no number. */
export function conceptLabel({ id, name }) {
  if (id === undefined) return h("span.concept-label", h("bdi", name), h("span.tag", "saved"));
  return h("span.concept-label", badge(id), h("bdi", name ?? `Concept ${id}`));
}

/** A model's suggestion for a concept with no name. With `accept`, a button makes it the name. */
export function suggestion(concept, accept) {
  if (!isSuggested(concept)) return null;
  const { id, suggested_name, suggestion_confidence: sure } = concept;
  const attributes = {
    onclick: () => accept(suggested_name),
    "aria-label": `Accept “${suggested_name}” for concept ${id}`,
  };
  return h(
    "span.row.suggestion",
    h(
      "span.quiet",
      { title: sure && `Confidence: ${percent(sure)}` },
      "Its exemplars look like ",
      h("bdi.suggested", suggested_name),
      " (model-labelled).",
    ),
    Boolean(accept) && state.access.admin && h("button.small", attributes, "Accept"),
  );
}

/**
 * Stores a name, and puts it into `concept` as the server keeps it. If somebody has named the
 * concept since it was read, their name stays, `concept` gets that, and the error says so.
 */
export async function giveName(bank, classId, concept, name) {
  const [path, query] = [`banks/${bank.model}/classes/${classId}`, { bank: bank.name }];
  const put = { method: "PUT", query, json: { name, replaces: concept.name } };
  try {
    concept.name = (await json(`${path}/concepts/${concept.id}`, put)).name;
    state.edition += 1;
  } catch (error) {
    if (error.code !== "name_changed") throw error;
    concept.name = (await json(path, { query })).concepts[concept.id].name;
    state.edition += 1;
    const change = concept.name ? `named it “${concept.name}”` : "removed its name";
    throw new Error(
      `Concept ${concept.id} was not renamed, since somebody has ${change} meanwhile.`,
    );
  }
}

/** The checksum keeps it from leading to another bank that has taken the name. */
export const bankLink = (model, { name, sha256 }, classId) =>
  h(
    "a",
    { href: link("banks", { model, bank: name, class: classId, sha256: sha256.slice(0, 12) }) },
    state.access.admin ? "Name these concepts" : "See these concepts",
  );

export const className = ({ label, distinct_label }) => distinct_label ?? label;

/** A class in a list of matches. Another name shows where it tells two apart, or made the match. */
export function matchLabel(match, matches, query) {
  const fits = (name) => name.toLowerCase().includes(query.toLowerCase());
  const hasTwin = matches.some((other) => other !== match && other.label === match.label);
  const alias = fits(match.label) ? hasTwin && match.aliases[0] : match.aliases.find(fits);
  return h("span", h("bdi", match.label), Boolean(alias) && h("bdi.quiet", ` (${alias})`));
}
