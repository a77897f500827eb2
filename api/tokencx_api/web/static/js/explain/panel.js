// One choice of class, bank and method, and its explanation.

import { json } from "../api.js";
import { bar, field, fill, form, h, latest, percent, select, warning } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { loadExemplars } from "../parts/exemplars.js";
import { EVERY_CLASS, findBank, state } from "../state.js";
import { exportBar } from "./exports.js";
import { conceptCards, overview, savedCards } from "./maps.js";
import { previewOf } from "./photos.js";

export function createPanel(label, choice = {}) {
  const [settings, classes, result] = [h("div.row.settings"), h("div.choices"), h("div.result")];
  const status = h("p.quiet", { role: "status" });
  const [heading, search] = [h("h2", "Top classes"), classSearch((target) => change({ target }))];
  const saved = h("div.contents");
  let photo;
  let model;
  let digest;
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
    choice.concepts = stillSaved(choice.concepts);
    fill(
      saved,
      savedChooser(choice.concepts, (concepts) => change({ concepts })),
    );
    heading.hidden = state.headless;
    search.hidden = state.headless || Boolean(bank?.for_all);
    return { bank, method };
  }

  function drawClasses() {
    const [chosen] = answer.explanations;
    const isRegression = answer.activation === "regression";
    const offered = isRegression ? answer.outputs : answer.predictions;
    fill(heading, isRegression ? "Outputs" : "Top classes");
    const cells = ({ label, distinct_label, probability, value }) => [
      h("bdi", distinct_label ?? label),
      h("span.number", isRegression ? `${Number(value.toPrecision(4))}` : percent(probability, 1)),
      ...(isRegression ? [] : [bar(probability)]),
    ];
    if (chosen.class_id === EVERY_CLASS) {
      return fill(
        classes,
        offered.map((each) => h("div.choice.fixed", cells(each))),
        h("p.quiet", "This bank is for all photos, so its concepts explain no single class."),
      );
    }
    const listed = offered.some(({ class_id }) => class_id === chosen.class_id);
    const button = (each) =>
      h(
        "button.choice",
        {
          "aria-pressed": each.class_id === chosen.class_id,
          "data-key": each.class_id,
          onclick: () => change({ target: each.class_id }),
        },
        cells(each),
      );
    fill(classes, offered.map(button), !listed && button(chosen));
  }

  const run = latest(result, async (signal) => {
    const { bank, method } = drawSettings();
    const aimedAt = (target) => ({
      model,
      target: bank?.for_all ? undefined : target,
      bank: bank?.name,
      method: method?.name,
      concepts: choice.concepts,
    });
    fill(status, "Explaining…");
    try {
      const preview = await previewOf(photo, signal);
      const found = await json("explain", {
        query: aimedAt(choice.target),
        file: photo.file,
        signal,
      });
      const [explanation] = found.explanations;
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
      answer = found;
      drawClasses();
      fill(
        result,
        overview(answer, preview, bank, method),
        h(
          "div.stack.details",
          answer.warnings.map(warning),
          savedCards(answer, preview),
          conceptCards(answer, preview, exemplars),
          exportBar(photo.file, aimedAt(explanation.class_id), bank?.for_all),
        ),
      );
    } finally {
      if (!signal.aborted) fill(status);
    }
  });

  function explain(next) {
    if (photo && (next !== photo || model !== state.model || digest !== state.digest)) {
      choice.target = undefined;
      answer = undefined;
      fill(classes);
      fill(result);
    }
    [photo, model, digest] = [next, state.model, state.digest];
    run();
  }

  /** What is worth comparing with: the likeliest other class. */
  function alternative() {
    const offered = answer ? [...answer.predictions, ...answer.outputs] : [];
    const other = offered.find(({ class_id }) => class_id !== answer.explanations[0].class_id);
    return { ...choice, target: other?.class_id };
  }

  const controls = h("div.stack.controls", heading, classes, search, settings, saved, status);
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
    const { classes } = await json(`models/${state.model}/classes`, {
      query: { q, limit: 6 },
      signal,
    });
    if (takeFirst && classes.length) return choose(classes[0].class_id);
    const button = ({ class_id, label }) =>
      h(
        "button.choice",
        { onclick: () => choose(class_id) },
        h("bdi", label),
        h("span.number", `#${class_id}`),
      );
    fill(matches, classes.length ? classes.map(button) : h("p.quiet", "No class matches."));
  });
  return form("form", () => search(true), input, matches);
}
