// The list beside a bank's concepts: its classes, and the concepts that match a search.

import { json } from "../api.js";
import { count, fill, form, h, latest, pause, quiet } from "../dom.js";
import { matchLabel } from "../parts/names.js";
import { link } from "../state.js";

const [CLASSES, CONCEPTS] = [1000, 50]; // listed at most
const SURE_FIT = 3; // standard deviations; a lower fit of the exemplars may well be chance

/** `onListed` hears of the classes, whenever they have been read. */
export function bankSearch(onListed) {
  const list = h("div.stack");
  const input = h("input", {
    type: "search",
    maxlength: 200,
    placeholder: "Class or concept",
    "aria-label": "Search classes and concepts",
    oninput: () => draw(),
  });
  let bank;
  let chosen;

  const href = (classId, concept) =>
    link("banks", { model: bank.model, bank: bank.name, class: classId, concept });

  function classList({ classes, total }, q) {
    const entry = (match) =>
      h(
        "a.choice",
        { href: href(match.class_id), "data-key": match.class_id },
        matchLabel(match, classes, q),
        h("span.number", match.has_basis ? `#${match.class_id}` : "not in bank"),
      );
    const rest = total > CLASSES ? `; search to find those after the first ${CLASSES}` : "";
    return [
      quiet(total ? `${count(total, "class", "classes")}${rest}.` : "No class matches."),
      h("div.choices.long.classes", classes.map(entry)),
    ];
  }

  function conceptList({ concepts, note }) {
    const entry = ({ class_id, label, concept, name, suggested_name, matched_by }) => {
      const why = {
        name: h("bdi", name),
        suggested_name: [h("bdi.suggested", suggested_name), " (model-labelled)"],
        exemplars: "Its exemplars fit the text (model-labelled).",
      };
      return h(
        "a.choice.found",
        { href: href(class_id, concept) },
        h("bdi", `${label}, concept ${concept}`),
        h("span.quiet", why[matched_by]),
      );
    };
    const sure = concepts.filter(
      ({ matched_by, fit }) => matched_by !== "exemplars" || fit >= SURE_FIT,
    );
    const tally = count(sure.length, "concept");
    const words = sure.length === CONCEPTS ? `The best ${tally}.` : `${tally}.`;
    return [
      quiet(sure.length ? words : "No concept matches."),
      h("div.choices.long", sure.map(entry)),
      note && quiet(note),
    ];
  }

  const draw = latest(list, async (signal, opensFirst) => {
    const q = input.value.trim();
    if (q && !opensFirst) await pause(0.2); // a search of concepts reads the whole bank
    const ask = (kind, query) =>
      json(`banks/${bank.model}/${kind}`, { query: { bank: bank.name, q, ...query }, signal });
    const [classes, concepts] = await Promise.all([
      !bank.for_all && ask("classes", { limit: CLASSES, has_basis: q ? null : true }),
      Boolean(q) && ask("concepts", { limit: CONCEPTS }),
    ]);
    fill(list, classes && classList(classes, q), concepts && conceptList(concepts));
    if (classes) onListed(classes.classes);
    mark(chosen);
    if (opensFirst) list.querySelector("a")?.click();
  });

  /** Marks the class that is shown, and brings it into the list's view. */
  function mark(classId) {
    chosen = classId;
    for (const entry of list.querySelectorAll(".classes a")) {
      entry.ariaCurrent = entry.dataset.key === chosen;
      if (entry.dataset.key !== chosen) continue;
      // Only the list scrolls, where `scrollIntoView` would move the page too.
      const box = entry.parentElement;
      const above = entry.offsetTop - box.scrollTop;
      if (above < 0 || above > box.clientHeight) box.scrollTop += above - box.clientHeight / 2;
    }
  }

  /** Lists a bank. The text that was typed for another model is dropped. */
  function open(next) {
    if (next.model !== bank?.model) input.value = "";
    bank = next;
    draw();
  }

  const search = form("form", () => draw(true), input);
  const element = h("section.card.stack", { "aria-label": "Classes" }, search, list);
  return { element, open, mark };
}
