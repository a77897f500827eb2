// Banks: choose a bank and a class, and study its concepts.

import { json } from "../api.js";
import { count, failure, field, fill, h, latest, note, select } from "../dom.js";
import { EVERY_CLASS, findBank, link, loadBanks, state } from "../state.js";
import { buildSection } from "./builds.js";
import { classDetail } from "./concepts.js";

const PAGE = 100;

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
  let asked = {};
  let bank;

  const activate = latest(problems, async (_, name) => {
    await json(`banks/${state.model}/active`, { method: "PUT", json: { bank: name } });
    await loadBanks();
    fill(problems);
    show(asked);
  });

  function drawHeader() {
    if (!bank)
      return fill(
        header,
        note(`${state.model} has no bank yet. Build one below, or run \`tokencx banks build\`.`),
      );
    const onchange = (event) => {
      location.hash = link("banks", { bank: event.target.value });
    };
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
      ),
      bank.error && failure(bank.error),
    );
  }

  const drawList = latest(list, async (signal, limit = PAGE) => {
    const q = search.value.trim();
    const query = { bank: bank.name, q, limit, has_basis: q ? null : true };
    const { classes, total } = await json(`banks/${state.model}/classes`, { query, signal });
    if (!asked.class && classes.length) {
      asked.class = String(classes[0].class_id);
      drawDetail();
    }
    const entry = ({ class_id, label, has_basis }) =>
      h(
        "a.choice",
        {
          href: link("banks", { bank: bank.name, class: class_id }),
          "aria-current": String(class_id) === asked.class,
          "data-key": class_id,
        },
        h("span", label),
        h("span.number", has_basis ? `#${class_id}` : "not in bank"),
      );
    const more = h("button", { onclick: () => drawList(1000) }, `Show more of ${total}`);
    fill(
      list,
      total ? h("div.choices.long", classes.map(entry)) : h("p.quiet", "No class matches."),
      total > limit && limit === PAGE && more,
    );
  });

  const drawDetail = latest(detail, async (signal, source) => {
    fill(
      detail,
      await classDetail(bank, bank.for_all ? EVERY_CLASS : asked.class, source, drawDetail, signal),
    );
  });

  function show(query) {
    asked = query;
    bank = findBank(asked.bank) ?? state.banks[0];
    drawHeader();
    browser.hidden = !bank || Boolean(bank.error);
    if (browser.hidden) return;
    chooser.hidden = bank.for_all;
    browser.className = bank.for_all ? "stack" : "browser";
    if (!bank.for_all) drawList(list.querySelectorAll("a").length > PAGE ? 1000 : PAGE);
    if (bank.for_all || asked.class) drawDetail();
  }

  const builds = buildSection(() => show(asked), activate);
  return { element: h("div.stack", header, problems, browser, builds), show };
}
