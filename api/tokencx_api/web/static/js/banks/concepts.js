// One class of a bank: its concepts' exemplars, diagnostics and names.

import { json } from "../api.js";
import { field, fill, form, h, latest, note, percent, quiet, select } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { loadExemplars } from "../parts/exemplars.js";
import { conceptLabel, giveName, suggestion } from "../parts/names.js";
import { link, state } from "../state.js";
import { trialOffer } from "./trial.js";

const PAGE = 25;
const SOURCES = [
  ["bank", "The bank's photos"],
  ["index", "Your indexed photos"],
];

const drafts = new Map(); // names that were typed and not saved, which outlast a redrawing

/** `concept` is the id of one that a search has led to, if any. */
export async function classDetail(bank, { classId, source, concept: sought }, redraw, signal) {
  const path = `banks/${bank.model}/classes/${encodeURIComponent(classId)}`;
  const found = await json(path, { query: { bank: bank.name }, signal });
  const names = [`class ${found.class_id}`, found.synset].filter(Boolean).join(", ");
  const heading = h("h2", found.label, found.class_id >= 0 && h("span.quiet", ` ${names}`));
  if (!found.has_basis) {
    return [
      heading,
      note(
        "This bank has no concepts for the class. Each photo of it gets concepts of its own, until you build a bank that holds it.",
      ),
    ];
  }
  const exemplars = await loadExemplars(
    bank.model,
    found.class_id,
    { bank: bank.name, limit: 10, source },
    signal,
  );
  const sources = select(SOURCES, exemplars.source, {
    onchange: (event) => redraw(event.target.value),
    "data-key": "source",
  });
  let picturesOf = (id) => exemplars.hasPictures(id) && exemplars.strip(id);
  let absence = exemplars.strip;
  function row(concept) {
    const pictures = picturesOf(concept.id);
    const element = conceptRow(concept, found.class_id, bank, Boolean(pictures));
    element.append(pictures || (absence(concept.id) ?? ""));
    element.classList.toggle("sought", String(concept.id) === sought);
    return element;
  }
  const concepts = found.concepts.toSorted((a, b) => (b.importance ?? 0) - (a.importance ?? 0));
  const list = h("div.stack");
  function drawRows() {
    const rows = h("div.stack");
    const first = Math.max(PAGE, 1 + concepts.findIndex(({ id }) => String(id) === sought));
    fill(list, rows, paged(rows, concepts, row, PAGE, "Show more concepts", first));
  }
  function onTried(mapsOf) {
    [picturesOf, absence] = [mapsOf, () => quiet("None of these photos shows this concept.")];
    drawRows();
  }
  drawRows();
  return [
    h("div.row.spread", heading, exemplars.sources.length > 1 && field("Exemplars from", sources)),
    exemplars.remark,
    !exemplars.source && trialOffer(bank, found.class_id, onTried),
    !state.access.admin && note("Naming a concept needs an admin key."),
    concepts[0].importance >= 0 &&
      h(
        "p.quiet",
        "The most important come first. Importance is a concept's total Sobol index: the share of the logit's variance that it takes part in, as all concepts are dimmed at random.",
      ),
    list,
    diagnostics(found.diagnostics, bank),
  ];
}

/** A suggestion can be accepted only where there are pictures to check it against. */
function conceptRow(concept, classId, bank, hasPictures) {
  const [title, status] = [h("div.row"), h("div.quiet", { role: "status" })];
  const key = [bank.model, bank.name, bank.sha256, classId, concept.id].join("/");
  const save = latest(status, async (_, name) => {
    if (!name.trim() && !concept.name) return fill(status, "Type a name first.");
    await giveName(bank, classId, concept, name).finally(drawTitle);
    if (input.value !== name) return; // typed on meanwhile
    drafts.delete(key);
    fill(status, concept.name ? "Saved." : "Name removed.");
  });
  const input = h("input", {
    name: "name",
    value: drafts.get(key) ?? concept.name,
    maxlength: 100,
    autocomplete: "off",
    placeholder: "What does it show?",
    "aria-label": `Name of concept ${concept.id}`,
    "data-key": key,
    oninput: () => {
      drafts.set(key, input.value);
      fill(status);
    },
  });
  const button = h("button", { type: "submit" }, "Save");

  function accept(name) {
    input.value = name;
    button.focus();
    save(name);
  }

  function drawTitle() {
    fill(
      title,
      h("h3", conceptLabel(concept)),
      suggestion(concept, hasPictures && accept),
      concept.importance >= 0 && h("span.tag", `importance ${concept.importance.toFixed(3)}`),
    );
  }

  drawTitle();
  return h(
    "article.stack.named",
    h(
      "div.row.spread",
      title,
      state.access.admin && form("form.row", ({ name }) => save(name), status, input, button),
    ),
  );
}

function diagnostics(values, bank) {
  const entries = Object.entries(values ?? {}).filter(
    ([name, value]) => value !== null && name !== "importance",
  );
  const lender = (id) => [
    h("a", { href: link("banks", { model: bank.model, bank: bank.name, class: id }) }, `#${id}`),
    " ",
  ];
  const written = (name, value) => {
    if (name === "borrowed_from") return value.length ? value.map(lender) : "no class";
    if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
    if (name === "explained_variance") return percent(value, 1);
    return value.toLocaleString("en", {
      maximumSignificantDigits: Number.isInteger(value) ? 21 : 3,
    });
  };
  const item = ([name, value]) =>
    h("div", h("dt", name.replaceAll("_", " ")), h("dd", written(name, value)));
  return h(
    "div.stack.named",
    h("h3", "Diagnostics"),
    entries.length ? h("dl.facts", entries.map(item)) : h("p.quiet", "The bank records none."),
  );
}
