// Starting a job over many photos: an audit, or one that explains each.

import { json, photoForm } from "../api.js";
import { field, fill, form, h, note, once, quiet, select, starter } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { NO_FOLDERS } from "../parts/jobs.js";
import { findBank, link, state } from "../state.js";

const TASKS = [
  ["audit", "Find errors and shortcuts"],
  ["explain", "Browse the concepts"],
];
const HINTS = {
  audit:
    "It looks for what the model leans on and should not, such as a logo or a background. Photos in class folders give it their labels.",
  explain: "It explains each photo, and shows which concepts each class leans on.",
};
const NEW_BANK = "(new)"; // which is no bank's name

export function jobForm() {
  const [status, hint] = [h("div", { "aria-live": "polite" }), h("p.quiet")];
  const task = select(TASKS, "audit", { onchange: () => update() });
  const files = h("input", { type: "file", multiple: true });
  const folder = h("input", { name: "folder" });
  const against = h("input", { name: "against", placeholder: "Another folder, if any" });
  const boxes = h("input", { name: "boxes", placeholder: "A file or folder, if any" });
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
    const hasActive = state.banks.some((bank) => bank.active && fits(bank));
    if (isAudit() && state.access.admin)
      names.splice(hasActive ? names.length : 0, 0, [NEW_BANK, "A new one, from these photos"]);
    else if (!hasActive) names.unshift(["", "none"]);
    const onchange = (event) => {
      choice.bank = event.target.value;
      update();
    };
    const chosen = names.some(([name]) => name === choice.bank) ? choice.bank : findBank()?.name;
    const menu = select(names, chosen, { name: "bank", onchange, "data-key": "bank" });
    fill(banks, names.length > 1 && field("Bank", menu));
    return findBank(menu.value);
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
    for (const control of [against, boxes]) offer(control, isAudit());
    offer(target, !isAudit() && !state.headless && !bank?.for_all);
    folder.required = isAudit();
    fill(folder.previousSibling, isAudit() ? "Folder on the server" : "Or a folder on the server");
  }

  function startAudit({ bank, ...paths }) {
    const given = Object.fromEntries(Object.entries(paths).filter(([, path]) => path));
    const whose = bank === NEW_BANK ? { new_bank: true } : { bank: bank || null };
    return json(`audits/${state.model}`, { json: { ...given, ...whose } });
  }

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
    const job = await (isAudit() ? startAudit(values) : startExplaining(values));
    fill(status);
    files.value = "";
    location.hash = link("audit", { job: job.id });
  });
  const element = h(
    "section.card.stack",
    { "aria-label": "Audit a folder" },
    h("h2", "Audit a folder"),
    hint,
    form(
      "form.row.ends",
      start,
      field("Task", task),
      field("Photos", files),
      field("", folder),
      field("Compare with", against),
      field("Objects' boxes", boxes),
      field("Class", target),
      banks,
      saved,
      starter("button.primary", { type: "submit" }, "Start audit"),
    ),
    !state.access.folders &&
      note(`${NO_FOLDERS} Finding shortcuts needs one; or run \`tokencx audit FOLDER\` there.`),
    status,
  );
  return { element, update };
}
