// Banks: choose a bank and a class, and study its concepts.

import { json } from "../api.js";
import { count, failure, field, fill, h, latest, note, select } from "../dom.js";
import { EVERY_CLASS, findBank, link, loadBanks, state } from "../state.js";
import { buildSection } from "./builds.js";
import { classDetail } from "./concepts.js";
import { namingOffer } from "./naming.js";
import { bankSearch } from "./search.js";

export function banksView() {
  const [header, detail, problems] = [
    h("div.stack"),
    h("section.card.stack", { "aria-label": "Class" }),
    h("div"),
  ];
  const chooser = bankSearch(([first]) => {
    if (asked.class || !first) return;
    asked.class = String(first.class_id);
    chooser.mark(asked.class);
    drawDetail();
  });
  const browser = h("div.browser", chooser.element, detail);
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
    if (asked.model && asked.model !== state.model) {
      const away = `This server does not serve the model ${asked.model}.`;
      return fill(header, failure(away), h("a", { href: "#banks" }, "See the active bank"));
    }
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
      location.hash = link("banks", { model: state.model, bank: event.target.value });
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

  const drawDetail = latest(detail, async (signal, source = asked.source) => {
    const classId = bank.for_all ? EVERY_CLASS : asked.class;
    const shown = { classId, source, concept: asked.concept };
    fill(detail, await classDetail(bank, shown, drawDetail, signal));
    detail.querySelector(".sought")?.scrollIntoView({ block: "nearest" });
  });

  /** `isNavigation`: whether the user came here. Otherwise the same bank's class is left alone. */
  function show(query, isNavigation = true) {
    const before = identity();
    asked = query;
    // A name that is gone must not lead to another bank, whose concepts would then be renamed.
    bank = findBank(asked.bank) ?? (asked.bank ? undefined : state.banks[0]);
    if (asked.sha256 && !bank?.sha256?.startsWith(asked.sha256)) bank = undefined;
    if (asked.model && asked.model !== state.model) bank = undefined;
    const isSame = identity() === before;
    drawHeader();
    builds.update();
    browser.hidden = !bank || Boolean(bank.error);
    if (browser.hidden) return fill(detail);
    if (isSame && !isNavigation) return;
    if (bank.for_all || asked.class) drawDetail();
    else fill(detail);
    chooser.mark(asked.class);
    if (!isSame || !asked.class) chooser.open(bank);
  }

  const builds = buildSection(() => show(asked, false), activate);
  return { element: h("div.stack", header, problems, browser, builds.element), show };
}
