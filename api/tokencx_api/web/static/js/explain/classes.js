// Choosing the class to explain, and the one to hold against it.

import { json } from "../api.js";
import { bar, count, fill, form, h, latest, percent, quiet } from "../dom.js";
import { className, matchLabel } from "../parts/names.js";
import { EVERY_CLASS } from "../state.js";

const MATCHES = 50;

export const offered = (answer) => [...answer.predictions, ...answer.outputs];

/** Whether its classes compete. The two sides of a single logit have nothing to contrast. */
const isChoice = (answer) => answer.activation === "softmax";

/** The likeliest class beside the explained one. */
export const runnerUp = (answer) =>
  offered(answer).find(({ class_id }) => class_id !== answer.explanations[0].class_id);

export function classRows(answer, change, method, { multiLabel }) {
  const [[chosen], classes] = [answer.explanations, offered(answer)];
  const isRegression = answer.activation === "regression";
  const cells = (each) => [
    h("bdi", className(each)),
    h(
      "span.number",
      isRegression ? `${Number(each.value.toPrecision(4))}` : percent(each.probability, 1),
    ),
    !isRegression && bar(each.probability),
  ];
  if (chosen.class_id === EVERY_CLASS) {
    return [
      classes.map((each) => h("div.choice.fixed", cells(each))),
      quiet("This bank is for all photos, so its concepts explain no single class."),
    ];
  }
  const mayContrast = method.per_class && (isChoice(answer) || multiLabel);
  function row(each) {
    const { class_id } = each;
    const [isChosen, isRival] = [chosen, chosen.versus].map((one) => one?.class_id === class_id);
    const explain = {
      "aria-pressed": isChosen,
      "data-key": class_id,
      // The top class stays "the top class" when the photo changes.
      onclick: () => change({ target: each === classes[0] ? undefined : class_id }),
    };
    const words = `${className(chosen)} vs ${className(each)}`;
    const contrast = {
      title: words,
      "aria-label": words,
      "aria-pressed": isRival,
      "data-key": `versus ${class_id}`,
      onclick: () => change({ versus: isRival ? undefined : class_id }),
    };
    return h(
      "div.class",
      h("button.choice", explain, cells(each)),
      !isChosen && mayContrast && h("button.small", contrast, "vs"),
    );
  }
  const isListed = classes.some(({ class_id }) => class_id === chosen.class_id);
  return [
    classes.map(row),
    !isListed && row({ ...chosen, value: chosen.logit }),
    !method.per_class && quiet(`${method.title} gives the same map for every class.`),
    multiLabel && quiet("Each class is judged alone, so several may be likely at once."),
  ];
}

/** Says why a photo's top probability has changed with the method, if it has. */
export function precisionNote(first, top, method) {
  if (!first || first.method.name === method.name) return null;
  const [before, now] = [first, top].map(({ probability }) => percent(probability, 1));
  return (
    before !== now &&
    quiet(
      `Under ${first.method.title}, ${className(first)} had ${before}. The two methods run the model at different precisions; \`--precision exact\` makes them agree.`,
    )
  );
}

/** One click from "why this class" to "why this class and not the next", and back. */
export function versusButton(answer, change, method) {
  const [[chosen], rival] = [answer.explanations, runnerUp(answer)];
  if (
    !method.per_class ||
    !rival ||
    chosen.class_id === EVERY_CLASS ||
    !(isChoice(answer) || chosen.versus)
  )
    return null;
  const onclick = () => change({ versus: chosen.versus ? undefined : rival.class_id });
  const words = chosen.versus
    ? `Explain ${className(chosen)} alone`
    : `Why not ${className(rival)}?`;
  return h("button", { onclick, "data-key": "versus" }, words);
}

export function classSearch(modelOf, onChoose) {
  const matches = h("div", { "aria-live": "polite" });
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
    const { classes, total } = await json(`models/${modelOf()}/classes`, {
      query: { q, limit: MATCHES },
      signal,
    });
    if (!total) return fill(matches, quiet("No class matches."));
    if (takeFirst) return choose(classes[0].class_id);
    const button = (match) =>
      h(
        "button.choice",
        { onclick: () => choose(match.class_id) },
        matchLabel(match, classes, q),
        h("span.number", `#${match.class_id}`),
      );
    const shown = total > MATCHES ? `; these are the best ${MATCHES}` : "";
    fill(
      matches,
      quiet(`${count(total, "class matches", "classes match")}${shown}.`),
      h("div.choices.matches", classes.map(button)),
    );
  });
  return form("form", () => search(true), input, matches);
}
