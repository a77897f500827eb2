// One choice of model, class, bank and method, and its explanation.

import { fill, h, latest, note, warning } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { loadExemplars } from "../parts/exemplars.js";
import { factsOf, state } from "../state.js";
import { ask, isSlow, waiting } from "./asking.js";
import { CARDS } from "./cards.js";
import { classRows, classSearch, precisionNote, runnerUp, versusButton } from "./classes.js";
import { exportBar } from "./exports.js";
import { previewOf } from "./photos.js";
import { resultParts } from "./result.js";
import { settingsMenus, settle } from "./settings.js";

/**
 * With no `choice.target`, a panel explains the top class, or with `isSecond` the runner-up. With
 * no `choice.model` it follows the page's model. `onRenamed` hears that a concept has a new name.
 */
export function createPanel(label, choice, onRenamed, choosesModel = false) {
  const [settings, classes, result] = [h("div.row.settings"), h("div.choices"), h("div.result")];
  const [status, weighing] = [h("p.quiet", { role: "status" }), h("div.weighing")];
  const [title, heading] = [h("p.model"), h("h2", "Top classes")];
  const search = classSearch(
    () => facts.model,
    (target) => change({ target }),
  );
  const [saved, exports, renaming] = [h("div.contents"), exportBar(), h("div")];
  let photo;
  let facts; // of the model that was last asked
  let answer;
  let firstTop; // the top class of this photo's first answer, and that answer's method

  function change(changes) {
    if ("target" in changes) Object.assign(choice, { versus: undefined, isSecond: false });
    if ("model" in changes) Object.assign(choice, { bank: undefined, isSecond: false });
    if ("versus" in changes && choice.isSecond && answer)
      Object.assign(choice, { target: answer.explanations[0].class_id, isSecond: false });
    Object.assign(choice, changes);
    fill(renaming);
    run();
  }

  function forgetAnswer(keepsClass) {
    if (!keepsClass) choice.target = undefined;
    choice.versus = undefined;
    answer = undefined;
    firstTop = undefined;
    for (const place of [classes, result, renaming]) fill(place);
  }

  function drawSettings() {
    const settled = settle(choice, facts);
    if (!settled.method.per_class) choice.versus = undefined;
    choice.concepts = stillSaved(choice.concepts, facts);
    fill(title, facts.model);
    fill(settings, settingsMenus(settled, facts, choosesModel, change));
    fill(
      saved,
      savedChooser(choice.concepts, (concepts) => change({ concepts }), facts),
    );
    heading.hidden = facts.headless;
    search.hidden = facts.headless || Boolean(settled.bank?.for_all);
    return settled;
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
    fill(weighing);
    parts.show(answer, true);
    try {
      const weighed = await ask(photo.file, { ...query, contributions: true }, null, signal);
      answer = { ...answer, explanations: weighed.explanations };
      exports.setWeighed(weighed.index === undefined);
    } catch (error) {
      signal.throwIfAborted();
      fill(weighing, warning(`The contributions could not be measured. ${error.message}`));
    }
    parts.show(answer, false);
  });

  async function draw(query, { preview, bank, method }, signal) {
    const [{ class_id, concepts, bank: used }] = answer.explanations;
    const unavailable = (error) => ({ remark: warning(error.message) });
    const exemplars =
      used &&
      (await loadExemplars(facts.model, class_id, { bank: used.name, limit: 5 }, signal).catch(
        unavailable,
      ));
    signal.throwIfAborted();
    const context = { preview, bank, method, exemplars, renaming, onRenamed };
    const parts = resultParts(answer, context);
    parts.show(answer, false);
    exports.aim({ photo, query, answer });
    fill(heading, answer.activation === "regression" ? "Outputs" : "Top classes");
    const [top] = answer.predictions;
    firstTop ??= top && { ...top, method };
    fill(classes, classRows(answer, change, method, facts), precisionNote(firstTop, top, method));
    fill(weighing);
    fill(
      result,
      h("div.row.spread.headline", parts.sentence, versusButton(answer, change, method)),
      parts.overview,
      h(
        "div.stack.details",
        answer.warnings.map(warning),
        parts.saved,
        parts.cards,
        renaming,
        weighing,
        exports.element,
      ),
    );
    if (facts.headless || !concepts.some(({ score }) => score > 0)) return;
    const start = () => weigh(parts, query);
    if (concepts.length <= CARDS) start();
    else fill(weighing, h("button", { onclick: start }, "Measure the contributions (slow)"));
  }

  const run = latest(result, async (signal) => {
    weigh.cancel();
    exports.suspend();
    const before = facts;
    facts = choice.model ? await factsOf(choice.model, signal) : { ...state };
    if (before && (before.model !== facts.model || before.digest !== facts.digest)) forgetAnswer();
    const [{ bank, method }, { model }] = [drawSettings(), facts];
    const query = { model, bank: bank?.name, method: method.name, concepts: choice.concepts };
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
    if (photo && next !== photo) forgetAnswer(keepsClass);
    photo = next;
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
  const layout = h("div.layout", controls, result);
  return {
    element: h("section.card.panel", { "aria-label": label }, title, layout),
    explain,
    stop,
    alternative,
  };
}
