// Banks: choose a bank and a class, and study its concepts.

import { json } from "../api.js";
import { count, failure, field, fill, h, latest, note, quiet, select } from "../dom.js";
import { matchLabel } from "../parts/names.js";
import { EVERY_CLASS, findBank, link, loadBanks, state } from "../state.js";
import { buildSection } from "./builds.js";
import { classDetail } from "./concepts.js";
import { namingOffer } from "./naming.js";

const LISTED = 1000;

export function banksView() {
  const [header, list, detail, problems] = [
    h("div.stack"),
    h("div.stack"),
    h("section.card.stack", { "aria-label": "Class" }),
    h("div"),
  ];
  const search = h("input", {
    type: "search",
    maxlength: 200,
    placeholder: "Search the classes",
    "aria-label": "Search the classes",
    oninput: () => drawList(),
  });
  const chooser = h("section.card.stack", { "aria-label": "Classes" }, search, list);
  const browser = h("div.browser", chooser, detail);
  const namings = new Map(); // one for each bank, so that its progress outlasts a redrawing
  let asked = {};
  let bank;

  const activate = latest(problems, async (_, name) => {
    await json(`banks/${state.model}/active`, { method: "PUT", json: { bank: name } });
    await loadBanks();
    fill(problems);
    show(asked, false);
  });

  const identity = () => [bank?.model, bank?.name, bank?.sha256].join("/");

  function naming() {
    if (bank.error || !state.access.admin) return [];
    const own = identity();
    const redraw = () => own === identity() && drawDetail();
    if (!namings.has(own)) namings.set(own, namingOffer(bank, redraw));
    return namings.get(own);
  }

  function drawHeader() {
    if (!bank && asked.bank) {
      const gone = `That bank no longer exists: ${asked.bank} of ${state.model} was ${findBank(asked.bank) ? "built anew, with other concepts" : "removed"}.`;
      return fill(header, failure(gone), h("a", { href: "#banks" }, "See the active bank"));
    }
    if (!bank)
      return fill(
        header,
        note(`${state.model} has no bank yet. Build one below, or run \`tokencx banks build\`.`),
      );
    const onchange = (event) => {
      location.hash = link("banks", { bank: event.target.value });
    };
    const [offer, progress] = naming();
    const source = bank.provenance?.source;
    const size = bank.for_all
      ? `${count(bank.rank, "concept")} for all photos`
      : `${count(bank.classes, "class", "classes")}, ${count(bank.rank, "concept")} each`;
    const method = `${bank.kind === "place" ? "PLACE with the objective" : "recipe"} ${bank.recipe}`;
    fill(
      header,
      h(
        "div.row.ends",
        field(
          "Bank",
          select(
            state.banks.map(({ name }) => [name, name]),
            bank.name,
            { onchange, "data-key": "bank" },
          ),
        ),
        bank.active && h("span.tag", "Active"),
        !bank.active &&
          !bank.error &&
          state.access.admin &&
          h("button.primary", { onclick: () => activate(bank.name) }, "Activate"),
        !bank.error &&
          h("p.quiet", `${size}, ${method}${typeof source === "string" ? `, from ${source}` : ""}`),
        offer,
      ),
      progress,
      bank.error && failure(bank.error),
    );
  }

  function markChosen() {
    for (const entry of list.querySelectorAll("a")) {
      entry.ariaCurrent = entry.dataset.key === asked.class;
      const box = entry.parentElement;
      if (entry.dataset.key !== asked.class) continue;
      // Only the list scrolls, where `scrollIntoView` would move the page too.
      const above = entry.offsetTop - box.scrollTop;
      if (above < 0 || above > box.clientHeight) box.scrollTop += above - box.clientHeight / 2;
    }
  }

  const drawList = latest(list, async (signal) => {
    const q = search.value.trim();
    const query = { bank: bank.name, q, limit: LISTED, has_basis: q ? null : true };
    const { classes, total } = await json(`banks/${state.model}/classes`, { query, signal });
    if (!asked.class && classes.length) {
      asked.class = String(classes[0].class_id);
      drawDetail();
    }
    const entry = (match) =>
      h(
        "a.choice",
        {
          href: link("banks", { bank: bank.name, class: match.class_id }),
          "data-key": match.class_id,
        },
        matchLabel(match, classes, q),
        h("span.number", match.has_basis ? `#${match.class_id}` : "not in bank"),
      );
    const rest = total > LISTED ? `; search to find those after the first ${LISTED}` : "";
    fill(
      list,
      quiet(total ? `${count(total, "class", "classes")}${rest}.` : "No class matches."),
      h("div.choices.long", classes.map(entry)),
    );
    markChosen();
  });

  const drawDetail = latest(detail, async (signal, source = asked.source) => {
    fill(
      detail,
      await classDetail(bank, bank.for_all ? EVERY_CLASS : asked.class, source, drawDetail, signal),
    );
  });

  /** `isNavigation`: whether the user came here. Otherwise the same bank's class is left alone. */
  function show(query, isNavigation = true) {
    const before = identity();
    asked = query;
    // A name that is gone must not lead to another bank, whose concepts would then be renamed.
    bank = findBank(asked.bank) ?? (asked.bank ? undefined : state.banks[0]);
    if (asked.sha256 && !bank?.sha256?.startsWith(asked.sha256)) bank = undefined;
    const isSame = identity() === before;
    drawHeader();
    builds.update();
    browser.hidden = !bank || Boolean(bank.error);
    if (browser.hidden) return fill(detail);
    if (isSame && !isNavigation) return;
    chooser.hidden = bank.for_all;
    browser.className = bank.for_all ? "stack" : "browser";
    if (bank.for_all || asked.class) drawDetail();
    if (isSame && asked.class) markChosen();
    else if (!bank.for_all) drawList();
  }

  const builds = buildSection(() => show(asked, false), activate);
  return { element: h("div.stack", header, problems, browser, builds.element), show };
}
