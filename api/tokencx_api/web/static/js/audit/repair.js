// Repairing a suspect, and what the repair changed.

import { json } from "../api.js";
import { field, fill, form, h, note, once, quiet, starter, table, warning } from "../dom.js";
import { leftOut, nameInput } from "../parts/jobs.js";
import { link, state } from "../state.js";
import { written } from "./accuracy.js";

export function repairOffer(job, audit, { class_id, concepts }) {
  if (!state.access.admin) return quiet("A repair needs an admin key.");
  if (!audit.accuracy) return quiet("A repair needs photos with labels.");
  const [place, problems] = [h("div.stack"), h("div")];
  const start = once(problems, async (_, { name }) => {
    const removed = concepts.map((id) => `${class_id}:${id}`);
    const asked = { folder: job.folder, bank: audit.bank, concepts: removed, name };
    location.hash = link("audit", {
      job: (await json(`repairs/${job.model}`, { json: asked })).id,
    });
  });
  function ask() {
    const input = nameInput(`${job.model.slice(0, 55)}-repaired`);
    fill(
      place,
      quiet(`A copy of ${job.model} is tuned to ignore it. The model itself stays as it is.`),
      form(
        "form.row.ends",
        start,
        field("New model's name", input),
        starter("button.primary", { type: "submit" }, "Start repair"),
      ),
      problems,
    );
    input.focus();
  }
  fill(place, h("button.primary", { onclick: ask }, "Repair"));
  return place;
}

export async function readRepair(job, _, signal) {
  const skipped = await leftOut(job, signal);
  if (job.state !== "finished") return skipped;
  const repair = await json(`jobs/${job.id}/report`, { query: { format: "json" }, signal });
  const row = ({ label, photos, before, after }) => [
    h("bdi", label ?? photos),
    written(before),
    written(after),
  ];
  const compared = (title, rows) => table([title, repair.model, repair.new_model], rows.map(row));
  return h(
    "section.card.stack.sentence",
    { "aria-label": "Repair" },
    h("h2", repair.summary),
    repair.warnings.map(warning),
    note(repair.next_step),
    skipped,
    quiet("Accuracy on photos that the repair did not see. Each range is a 95% interval."),
    compared("Photos", repair.accuracy),
    compared("Class", repair.classes),
  );
}
