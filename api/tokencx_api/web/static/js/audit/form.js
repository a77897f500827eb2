// Starting a job over many photos: an audit, or one that explains each.

import { json, photoForm } from "../api.js";
import { field, fill, form, h, note, once, quiet, select, starter } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { filledIn, NO_FOLDERS, pathInput } from "../parts/folders.js";
import { findBank, link, state } from "../state.js";

const TASKS = [
  ["audit", "Find errors and shortcuts"],
  ["explain", "Browse the concepts"],
];
const HINTS = {
  audit:
    "An audit looks for what the model relies on and should not, such as a logo, a background or a scanner. Class folders or a label table give it the labels. A table of groups, with columns such as the site or the patient, adds the accuracy by each.",
  explain: "It explains each photo, and shows which concepts each class relies on.",
};
const TRAINING = [
  ["", "Let the audit tell"],
  ["true", "Yes"],
  ["false", "No"],
];

export function jobForm() {
  const [status, hint] = [h("div", { "aria-live": "polite" }), h("p.quiet")];
  const task = select(TASKS, "audit", { onchange: () => update() });
  const files = h("input", { type: "file", multiple: true });
  const folder = pathInput({ name: "folder" });
  const auditFields = [
    ["Table of groups", pathInput({ name: "groups", placeholder: "A CSV file, if any" })],
    ["Split by", h("input", { name: "split_by", placeholder: "A column, such as patient" })],
    ["Compare with", pathInput({ name: "against", placeholder: "Another folder, if any" })],
    ["Objects' boxes", pathInput({ name: "boxes", placeholder: "A file or folder, if any" })],
    ["Trained on these photos", select(TRAINING, "", { name: "training" })],
    ["Positive class", h("input", { name: "positive", placeholder: "If there are two" })],
  ];
  const target = h("input", { name: "target", placeholder: "Each photo's prediction" });
  const [banks, saved] = [h("div.contents"), h("div.contents")];
  const choice = {};
  const isAudit = () => task.value === "audit";

  function offer(control, isOffered) {
    control.disabled = !isOffered;
    control.closest(".field").hidden = !isOffered;
  }

  function drawBanks() {
    const fits = ({ error, kind }) => !error && !(isAudit() && kind === "place");
    const names = state.banks.filter(fits).map(({ name }) => [name, name]);
    if (isAudit()) names.unshift(["", "A new one, from these photos"]);
    else if (!findBank()) names.unshift(["", "none"]);
    const onchange = (event) => {
      choice[task.value] = event.target.value;
      update();
    };
    // A bank only knows what its own photos showed, so an audit fits a new one by default.
    const isKnown = names.some(([name]) => name === choice[task.value]);
    const chosen = isKnown ? choice[task.value] : isAudit() ? "" : findBank()?.name;
    const menu = select(names, chosen, { name: "bank", onchange, "data-key": "bank" });
    fill(banks, names.length > 1 && field("Bank", menu));
    return menu.value ? findBank(menu.value) : undefined;
  }

  /** The model, its banks and its saved concepts may have changed. */
  function update(view = {}) {
    const canAudit = state.access.folders && !state.headless && state.activation !== "regression";
    if (view.task === "explain" || !canAudit) task.value = "explain";
    offer(task, canAudit);
    fill(hint, HINTS[task.value]);
    const bank = drawBanks();
    choice.concepts = stillSaved(choice.concepts);
    const keep = (concepts) => Object.assign(choice, { concepts });
    fill(saved, !isAudit() && savedChooser(choice.concepts, keep));
    offer(files, !isAudit());
    offer(folder, state.access.folders);
    for (const [, control] of auditFields) offer(control, isAudit());
    offer(target, !isAudit() && !state.headless && !bank?.for_all);
    folder.required = isAudit();
    fill(folder.previousSibling, isAudit() ? "Folder on the server" : "Or a folder on the server");
  }

  const startAudit = (options) => json(`audits/${state.model}`, { json: options });

  function startExplaining({ folder, target, bank }) {
    if (Boolean(folder) === files.files.length > 0) {
      throw new Error(
        state.access.folders
          ? "Choose either photos or a folder on the server."
          : "Choose some photos first.",
      );
    }
    const body = photoForm(files.files);
    if (folder) body.append("folder", folder);
    const query = { model: state.model, target, bank, concepts: choice.concepts };
    return json("jobs", { body, query });
  }

  const start = once(status, async (_, values) => {
    fill(status, quiet("Sending…"));
    const job = await (isAudit() ? startAudit : startExplaining)(filledIn(values));
    fill(status);
    files.value = "";
    location.hash = link("audit", { job: job.id });
  });
  const content = h(
    "div.stack",
    hint,
    form(
      "form.row.ends",
      start,
      field("Task", task),
      field("Photos", files),
      field("", folder),
      auditFields.map(([label, control]) => field(label, control)),
      field("Class", target),
      banks,
      saved,
      starter("button.primary", { type: "submit" }, "Start audit"),
    ),
    !state.access.folders &&
      note(`${NO_FOLDERS} Finding shortcuts needs one; or run \`tokencx audit FOLDER\` there.`),
    status,
  );
  const element = h("details.card", h("summary", h("h2", "Audit a folder")), content);
  return { element, update };
}
