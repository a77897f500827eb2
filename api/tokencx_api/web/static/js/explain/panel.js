// One choice of class, bank and method, and its explanation.

import { field, fill, h, latest, note, select, warning } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { loadExemplars } from "../parts/exemplars.js";
import { findBank, state } from "../state.js";
import { ask, costOf, isSlow, waiting } from "./asking.js";
import { classRows, classSearch, runnerUp, versusButton } from "./classes.js";
import { exportBar } from "./exports.js";
import { previewOf } from "./photos.js";
import { CARDS, resultParts } from "./result.js";

/** With no `target`, a panel explains the top class, or with `isSecond` the runner-up. */
export function createPanel(label, choice = {}) {
  const [settings, classes, result] = [h("div.row.settings"), h("div.choices"), h("div.result")];
  const [status, weighing] = [h("p.quiet", { role: "status" }), h("div.weighing")];
  const [heading, search] = [h("h2", "Top classes"), classSearch((target) => change({ target }))];
  const [saved, exports] = [h("div.contents"), exportBar()];
  let photo;
  let model;
  let digest;
  let answer;

  function change(changes) {
    if ("target" in changes) Object.assign(choice, { versus: undefined, isSecond: false });
    if ("versus" in changes && choice.isSecond && answer)
      Object.assign(choice, { target: answer.explanations[0].class_id, isSecond: false });
    Object.assign(choice, changes);
    run();
  }

  function drawSettings() {
    const methods = state.methods.filter((method) => method.models.includes(model));
    const method = methods.find(({ name }) => name === choice.method) ?? methods[0];
    const banks = state.banks.filter((bank) => !bank.error);
    const bank = method?.concepts ? (findBank(choice.bank) ?? findBank()) : undefined;
    const menu = (name, choices, chosen) =>
      select(choices, chosen, {
        "data-key": name,
        onchange: (event) => change({ [name]: event.target.value }),
      });
    const bankNames = banks.map(({ name }) => [name, name]);
    if (!findBank()) bankNames.unshift(["", "none"]);
    const titles = methods.map((each) => [
      each.name,
      isSlow(each) ? `${each.title} (slow: ${costOf(each)})` : each.title,
    ]);
    fill(
      settings,
      field("Method", menu("method", titles, method?.name)),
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

  function cancel() {
    run.cancel();
    const again = h("button", { onclick: () => run() }, "Run it again");
    fill(status);
    fill(result, h("div.row.waiting", note("Cancelled."), again));
    again.focus();
  }

  /** Contributions take many passes, so they follow the pictures. */
  const weigh = latest(weighing, async (signal, parts, query) => {
    let [explanation] = answer.explanations;
    fill(weighing);
    parts.show(explanation, true);
    try {
      const asked = { ...query, contributions: true };
      const [weighed] = (await ask(photo.file, asked, null, signal)).explanations;
      // A name may have been accepted meanwhile.
      for (const concept of weighed.concepts)
        concept.name ??= explanation.concepts.find(({ id }) => id === concept.id)?.name;
      explanation = answer.explanations[0] = weighed;
    } catch (error) {
      signal.throwIfAborted();
      fill(weighing, warning(`The concepts could not be weighed. ${error.message}`));
    }
    parts.show(explanation, false);
  });

  async function draw(query, { preview, bank, method }, signal) {
    const [explanation] = answer.explanations;
    const { class_id, concepts } = explanation;
    const unavailable = (error) => ({ remark: warning(error.message) });
    const exemplars =
      explanation.bank &&
      (await loadExemplars(
        model,
        class_id,
        { bank: explanation.bank.name, limit: 5 },
        signal,
      ).catch(unavailable));
    signal.throwIfAborted();
    const parts = resultParts(answer, { preview, bank, method, exemplars });
    parts.show(explanation, false);
    exports.aim({ photo, query, answer });
    fill(heading, answer.activation === "regression" ? "Outputs" : "Top classes");
    fill(classes, classRows(answer, change));
    fill(weighing);
    fill(
      result,
      h("div.row.spread.headline", parts.sentence, versusButton(answer, change)),
      parts.overview,
      h(
        "div.stack.details",
        answer.warnings.map(warning),
        parts.saved,
        parts.cards,
        weighing,
        exports.element,
      ),
    );
    if (state.headless || !concepts.some(({ score }) => score > 0)) return;
    const start = () => weigh(parts, query);
    if (concepts.length <= CARDS) start();
    else fill(weighing, h("button", { onclick: start }, "Weigh the concepts (slow)"));
  }

  const run = latest(result, async (signal) => {
    weigh.cancel();
    const { bank, method } = drawSettings();
    const query = { model, bank: bank?.name, method: method?.name, concepts: choice.concepts };
    const aim = bank?.for_all ? {} : { target: choice.target, versus: choice.versus };
    const top_k = choice.isSecond && !bank?.for_all ? 2 : undefined; // of which the last is shown
    fill(status, "Explaining…");
    if (isSlow(method)) fill(result, waiting(model, method, cancel));
    try {
      const preview = await previewOf(photo, signal);
      const found = await ask(photo.file, { ...query, ...aim, top_k }, method, signal);
      answer = { ...found, explanations: found.explanations.slice(-1) };
      if (!bank?.for_all) aim.target = answer.explanations[0].class_id;
      await draw({ ...query, ...aim }, { preview, bank, method }, signal);
    } finally {
      if (!signal.aborted) fill(status);
    }
  });

  /** `keepsClass`: whether a class that the user chose stays with another photo. */
  function explain(next, keepsClass) {
    const isSameModel = model === state.model && digest === state.digest;
    if (photo && (next !== photo || !isSameModel)) {
      if (!keepsClass || !isSameModel) choice.target = undefined;
      choice.versus = undefined;
      answer = undefined;
      fill(classes);
      fill(result);
    }
    [photo, model, digest] = [next, state.model, state.digest];
    run();
  }

  function stop() {
    run.cancel();
    weigh.cancel();
  }

  /** What is worth comparing with: the likeliest other class. */
  function alternative() {
    const isTop = choice.target === undefined;
    const target = isTop || !answer ? undefined : runnerUp(answer)?.class_id;
    return { ...choice, target, versus: undefined, isSecond: isTop };
  }

  const controls = h("div.stack.controls", heading, classes, search, settings, saved, status);
  return {
    element: h("section.card.panel", { "aria-label": label }, h("div.layout", controls, result)),
    explain,
    stop,
    alternative,
  };
}
