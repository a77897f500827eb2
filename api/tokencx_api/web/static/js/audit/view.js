// Audit: explain a folder as a job, and read its concepts class by class.

import { json } from "../api.js";
import { bar, count, field, fill, form, h, latest, note, select } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { NO_FOLDERS, skippedPhotos, watchJob } from "../parts/jobs.js";
import { conceptColour, opacitySlider, scaleLegend } from "../parts/maps.js";
import { EVERY_CLASS, findBank, link, state } from "../state.js";
import { classReport } from "./report.js";
import { strength, summarise } from "./summary.js";

export function auditView() {
  const [element, chooser, progress, report] = [
    h("div.stack"),
    h("div"),
    h("div.stack"),
    h("div.stack"),
  ];
  const toolbar = h(
    "div.row.toolbar.ends",
    chooser,
    progress,
    opacitySlider(element),
    scaleLegend(),
  );
  const starter = jobForm();
  let chosenClass;

  function drawClasses(job, classes) {
    const [list, detail] = [
      h("div.choices.long"),
      h("section.card.stack", { "aria-label": "Class" }),
    ];
    const choose = (chosen) => {
      chosenClass = chosen.id;
      for (const [at, button] of [...list.children].entries())
        button.ariaPressed = classes[at] === chosen;
      fill(detail, classReport(job, chosen));
    };
    const shares = ({ concepts, photos }) =>
      concepts
        .filter(({ id }) => id !== undefined)
        .map(({ id, at }) => bar(strength(photos, at).share, conceptColour(id)));
    fill(
      list,
      classes.map((each) =>
        h(
          "button.choice",
          { onclick: () => choose(each) },
          h("span", each.label),
          h("span.number", each.photos.length),
          h("span.shares", shares(each)),
        ),
      ),
    );
    choose(
      classes.find(({ id }) => id === chosenClass) ??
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

  const show = latest(report, async (signal, { job: asked }) => {
    starter.update();
    const jobs = (await json("jobs", { query: { limit: 1000 }, signal })).jobs.filter(
      ({ kind }) => kind === "explain",
    );
    const id = asked ?? jobs[0]?.id;
    toolbar.hidden = !id;
    fill(report);
    if (!id) return;
    const onchange = (event) => {
      location.hash = link("audit", { job: event.target.value });
    };
    fill(
      chooser,
      field(
        "Job",
        select(
          jobs.map((job) => [job.id, describe(job)]),
          id,
          { onchange, "data-key": "job" },
        ),
      ),
    );
    const job = await watchJob(encodeURIComponent(id), progress, signal);
    const { classes, errors } = await summarise(job, signal);
    fill(
      report,
      skippedPhotos(errors, job.failed),
      classes.length ? drawClasses(job, classes) : note("This job has no results."),
    );
  });

  element.append(starter.element, toolbar, report);
  return { element, show };
}

function describe({ folder, total, created_at, model }) {
  const when = new Date(created_at).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
  return `${folder?.split(/[\\/]/).at(-1) ?? "Uploads"}: ${count(total, "photo")}, ${model}, ${when}`;
}

function jobForm() {
  const status = h("div", { "aria-live": "polite" });
  const files = h("input", { type: "file", multiple: true });
  const target = h("input", { name: "target", placeholder: "Each photo's prediction" });
  const [banks, saved, aim] = [h("div.contents"), h("div.contents"), field("Class", target)];
  const choice = {};

  /** The model, its banks and its saved concepts may have changed. */
  function update() {
    const bank = findBank(choice.bank);
    const names = state.banks.filter(({ error }) => !error).map(({ name }) => [name, name]);
    if (!findBank()) names.unshift(["", "none"]);
    const onchange = (event) => {
      choice.bank = event.target.value;
      update();
    };
    const menu = select(names, bank?.name, { name: "bank", onchange, "data-key": "bank" });
    fill(banks, names.length > 1 && field("Bank", menu));
    choice.concepts = stillSaved(choice.concepts);
    fill(
      saved,
      savedChooser(choice.concepts, (concepts) => Object.assign(choice, { concepts })),
    );
    target.disabled = state.headless || Boolean(bank?.for_all);
    aim.hidden = target.disabled;
  }

  const start = latest(status, async (_, { folder, target, bank }) => {
    if (Boolean(folder) === files.files.length > 0) {
      throw new Error(
        state.access.folders
          ? "Choose either photos or a folder on the server."
          : "Choose some photos first.",
      );
    }
    const body = new FormData();
    for (const file of files.files) body.append("image", file);
    if (folder) body.append("folder", folder);
    fill(status, h("p.quiet", "Sending…"));
    const query = { model: state.model, target, bank, concepts: choice.concepts };
    const job = await json("jobs", { body, query });
    fill(status);
    files.value = "";
    location.hash = link("audit", { job: job.id });
  });
  const element = h(
    "section.card.stack",
    { "aria-label": "Audit a folder" },
    h(
      "h2",
      "Audit a folder",
      h("span.quiet", " See which concepts each class leans on, across many photos."),
    ),
    form(
      "form.row.ends",
      start,
      field("Photos", files),
      state.access.folders && field("Or a folder on the server", h("input", { name: "folder" })),
      aim,
      banks,
      saved,
      h("button.primary", { type: "submit" }, "Start audit"),
    ),
    !state.access.folders && note(NO_FOLDERS),
    status,
  );
  return { element, update };
}
