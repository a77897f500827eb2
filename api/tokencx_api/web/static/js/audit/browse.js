// A job that explained photos, class by class.

import { bar, fill, h, note, quiet } from "../dom.js";
import { jobButton, skippedPhotos } from "../parts/jobs.js";
import { opacitySlider } from "../parts/layers.js";
import { conceptColour } from "../parts/names.js";
import { EVERY_CLASS, findBank, link, state } from "../state.js";
import { classReport } from "./concepts.js";
import { strength, summarise } from "./summary.js";

/** `view` holds the class and the sort, which the address keeps for a reload. */
export async function browseJob(job, view, signal) {
  const { classes, errors } = await summarise(job, signal);
  const element = h("div.stack");
  fill(
    element,
    skippedPhotos(errors, job.failed),
    classes.length
      ? [
          h("div.row.toolbar", exemplarOffer(job, classes), opacitySlider(element)),
          classBrowser(job, classes, view),
        ]
      : note("This job has no results."),
  );
  return element;
}

function exemplarOffer(job, classes) {
  const used = classes.find(({ bank }) => bank)?.bank;
  const isThere = used && job.model === state.model && findBank(used.name)?.sha256 === used.sha256;
  if (!isThere || !state.access.admin || job.state !== "finished") return null;
  function onFinished(_, output) {
    state.edition += 1;
    const first = classes.find(({ bank }) => bank).explained;
    const href = link("banks", {
      model: job.model,
      bank: used.name,
      class: first,
      source: "index",
    });
    output.append(h("a", { href }, "See the exemplars"));
  }
  const words = `Use these photos as exemplars of ${used.name}`;
  return h(
    "div.row.offer",
    jobButton(words, `jobs/${job.id}/exemplars`, {}, onFinished),
    quiet("Anyone who may read from this server then sees them."),
  );
}

function classBrowser(job, classes, view) {
  const [list, detail] = [
    h("div.choices.long"),
    h("section.card.stack", { "aria-label": "Class" }),
  ];
  function remember(changes) {
    Object.assign(view, changes, { job: job.id });
    history.replaceState(history.state, "", link("audit", view));
  }
  function choose(chosen) {
    for (const [at, button] of [...list.children].entries())
      button.ariaPressed = classes[at] === chosen;
    const rememberSort = (sort) => remember({ class: chosen.id, ...sort });
    fill(detail, classReport(job, chosen, view, rememberSort));
  }
  const shares = ({ concepts, photos }) =>
    concepts
      .filter(({ id }) => id !== undefined)
      .map(({ id, at }) => bar(strength(photos, at).share, conceptColour(id)));
  function entry(each) {
    function onclick() {
      remember({ class: each.id, by: undefined }); // each class has concepts of its own
      choose(each);
    }
    return h(
      "button.choice",
      { onclick },
      h("bdi", each.label),
      h("span.number", each.photos.length),
      h("span.shares", shares(each)),
    );
  }
  fill(list, classes.map(entry));
  choose(
    classes.find(({ id }) => String(id) === view.class) ??
      classes.find(({ bank }) => bank) ??
      classes[0],
  );
  if (classes.length === 1 && classes[0].id === EVERY_CLASS) return detail;
  return h(
    "div.browser",
    h("section.card.stack", { "aria-label": "Classes" }, h("h2", "Photos by class"), list),
    detail,
  );
}
