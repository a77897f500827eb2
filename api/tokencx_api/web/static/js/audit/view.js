// Audit: explain a folder as a job, and read its concepts class by class.

import { json } from "../api.js";
import { bar, count, field, fill, form, h, latest, note, select } from "../dom.js";
import { NO_FOLDERS, skippedPhotos, watchJob } from "../parts/jobs.js";
import { conceptColour, opacitySlider, scaleLegend } from "../parts/maps.js";
import { link, state } from "../state.js";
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
      concepts.map(({ id }) => bar(strength(photos, id).share, conceptColour(id)));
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
    return h(
      "div.browser",
      h("section.card.stack", { "aria-label": "Classes" }, h("h2", "Photos by class"), list),
      detail,
    );
  }

  const show = latest(report, async (signal, { job: asked }) => {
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

  element.append(jobForm(), toolbar, report);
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
  const start = latest(status, async (_, { folder, target }) => {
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
    const job = await json("jobs", { body, query: { model: state.model, target } });
    fill(status);
    files.value = "";
    location.hash = link("audit", { job: job.id });
  });
  return h(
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
      field("Class", h("input", { name: "target", placeholder: "Each photo's prediction" })),
      h("button.primary", { type: "submit" }, "Start audit"),
    ),
    !state.access.folders && note(NO_FOLDERS),
    status,
  );
}
