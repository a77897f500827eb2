// One choice of class, bank and method, and its explanation.

import { json } from "../api.js";
import { bar, field, fill, form, h, latest, percent, select, warning } from "../dom.js";
import { loadExemplars } from "../parts/exemplars.js";
import { findBank, state } from "../state.js";
import { exportBar } from "./exports.js";
import { conceptCards, overview } from "./maps.js";
import { previewOf } from "./photos.js";

export function createPanel(label, choice = {}) {
  const [settings, classes, result] = [h("div.row.settings"), h("div.choices"), h("div.result")];
  const status = h("p.quiet", { role: "status" });
  let photo;
  let model;
  let answer;

  function change(changes) {
    Object.assign(choice, changes);
    run();
  }

  function drawSettings() {
    const methods = state.methods.filter((method) => method.models.includes(model));
    const method = methods.find(({ name }) => name === choice.method) ?? methods[0];
    const banks = state.banks.filter((bank) => !bank.error);
    const bank = method?.concepts ? findBank(choice.bank) : undefined;
    const menu = (name, choices, chosen) =>
      select(choices, chosen, {
        "data-key": name,
        onchange: (event) => change({ [name]: event.target.value }),
      });
    const bankNames = banks.map(({ name }) => [name, name]);
    if (!findBank()) bankNames.unshift(["", "none"]);
    fill(
      settings,
      field(
        "Method",
        menu(
          "method",
          methods.map(({ name }) => [name, name]),
          method?.name,
        ),
      ),
      method?.concepts && banks.length > 0 && field("Bank", menu("bank", bankNames, bank?.name)),
    );
    return { bank, method };
  }

  function drawClasses() {
    const [chosen] = answer.explanations;
    const listed = answer.predictions.some(({ class_id }) => class_id === chosen.class_id);
    const button = ({ class_id, label, probability }) =>
      h(
        "button.choice",
        {
          "aria-pressed": class_id === chosen.class_id,
          "data-key": class_id,
          onclick: () => change({ target: class_id }),
        },
        h("span", label),
        h("span.number", percent(probability, 1)),
        bar(probability),
      );
    fill(classes, answer.predictions.map(button), !listed && button(chosen));
  }

  const run = latest(result, async (signal) => {
    const { bank, method } = drawSettings();
    const query = { model, target: choice.target, bank: bank?.name, method: method?.name };
    fill(status, "Explaining…");
    try {
      const preview = await previewOf(photo, signal);
      answer = await json("explain", { query, file: photo.file, signal });
      const [explanation] = answer.explanations;
      const unavailable = (error) => ({ remark: warning(error.message) });
      const exemplars =
        explanation.bank &&
        (await loadExemplars(
          model,
          explanation.class_id,
          { bank: explanation.bank.name, limit: 5 },
          signal,
        ).catch(unavailable));
      signal.throwIfAborted();
      drawClasses();
      fill(
        result,
        overview(explanation, preview, bank?.recipe, method),
        h(
          "div.stack.details",
          answer.warnings.map(warning),
          conceptCards(explanation, preview, exemplars),
          exportBar(photo.file, { ...query, target: explanation.class_id }),
        ),
      );
    } finally {
      if (!signal.aborted) fill(status);
    }
  });

  function explain(next) {
    if (photo && (next !== photo || model !== state.model)) {
      choice.target = undefined;
      answer = undefined;
      fill(classes);
      fill(result);
    }
    [photo, model] = [next, state.model];
    run();
  }

  /** What is worth comparing with: the likeliest other class. */
  function alternative() {
    const other = answer?.predictions.find(
      ({ class_id }) => class_id !== answer.explanations[0].class_id,
    );
    return { ...choice, target: other?.class_id };
  }

  const controls = h(
    "div.stack.controls",
    h("h2", "Top classes"),
    classes,
    classSearch((target) => change({ target })),
    settings,
    status,
  );
  return {
    element: h("section.card.panel", { "aria-label": label }, h("div.layout", controls, result)),
    explain,
    alternative,
  };
}

function classSearch(onChoose) {
  const matches = h("div.choices.matches", { "aria-live": "polite" });
  const input = h("input", {
    type: "search",
    maxlength: 200,
    placeholder: "Search any other class",
    "aria-label": "Search any other class",
    oninput: () => search(),
  });

  function choose(classId) {
    input.value = "";
    input.focus();
    search();
    onChoose(classId);
  }

  const search = latest(matches, async (signal, takeFirst) => {
    const q = input.value.trim();
    if (!q) return fill(matches);
    const { classes } = await json(`banks/${state.model}/classes`, {
      query: { q, limit: 6 },
      signal,
    });
    if (takeFirst && classes.length) return choose(classes[0].class_id);
    const button = ({ class_id, label }) =>
      h(
        "button.choice",
        { onclick: () => choose(class_id) },
        h("span", label),
        h("span.number", `#${class_id}`),
      );
    fill(matches, classes.length ? classes.map(button) : h("p.quiet", "No class matches."));
  });
  return form("form", () => search(true), input, matches);
}
