// Concepts and classes in words. A concept has a colour, a number, and its own or a suggested name.

import { json } from "../api.js";
import { h, percent } from "../dom.js";
import { link, state } from "../state.js";

// Okabe and Ito's colours, which stay apart for colour-blind readers.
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

export const conceptColour = (id) => COLOURS[id % COLOURS.length] ?? "#ffffff";
export const isSuggested = ({ name, suggested_name }) => Boolean(suggested_name && !name);

/** For places that hold only text. */
export function conceptName(concept) {
  if (isSuggested(concept)) return `${concept.suggested_name} (model-labelled)`;
  return concept.name ?? `Concept ${concept.id}`;
}

export const badge = (id) =>
  h("span.badge", { style: { "--colour": conceptColour(id) }, "aria-hidden": true }, id);

/** A concept's number in its colour, and its name. Colour alone never tells concepts apart.
 *  A saved concept has no number. */
export function conceptLabel(concept) {
  if (concept.id === undefined)
    return h("span.concept-label", h("bdi", concept.name), h("span.tag", "saved"));
  const name = isSuggested(concept)
    ? h("bdi.suggested", { title: "Model-labelled: it may be wrong" }, concept.suggested_name)
    : h("bdi", conceptName(concept));
  return h("span.concept-label", badge(concept.id), name);
}

/** Marks a suggested name as a model's, with a button that makes it the user's own. */
export function suggestion(concept, accept) {
  if (!isSuggested(concept)) return null;
  const { id, suggested_name, suggestion_confidence: sure } = concept;
  const attributes = {
    onclick: () => accept(suggested_name),
    "aria-label": `Accept “${suggested_name}” for concept ${id}`,
  };
  return h(
    "span.row.suggestion",
    h("span.quiet", { title: sure && `Confidence: ${percent(sure)}` }, "model-labelled"),
    accept && state.access.admin && h("button.small", attributes, "Accept"),
  );
}

/** Stores a name, and returns it as the server keeps it. */
export async function giveName(bank, classId, id, name) {
  const named = await json(`banks/${bank.model}/classes/${classId}/concepts/${id}`, {
    method: "PUT",
    query: { bank: bank.name },
    json: { name },
  });
  state.edition += 1;
  return named.name;
}

/** The checksum keeps it from leading to another bank that has taken the name. */
export const bankLink = ({ name, sha256 }, classId) =>
  h(
    "a",
    { href: link("banks", { bank: name, class: classId, sha256: sha256.slice(0, 12) }) },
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
