// Starting a job over many photos.

import { json, photoForm } from "../api.js";
import { field, fill, form, h, note, once, quiet, select, starter } from "../dom.js";
import { savedChooser, stillSaved } from "../parts/concepts.js";
import { NO_FOLDERS } from "../parts/jobs.js";
import { findBank, link, state } from "../state.js";

export function jobForm() {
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

  const start = once(status, async (_, { folder, target, bank }) => {
    if (Boolean(folder) === files.files.length > 0) {
      throw new Error(
        state.access.folders
          ? "Choose either photos or a folder on the server."
          : "Choose some photos first.",
      );
    }
    const body = photoForm(files.files);
    if (folder) body.append("folder", folder);
    fill(status, quiet("Sending…"));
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
      starter("button.primary", { type: "submit" }, "Start audit"),
    ),
    !state.access.folders && note(NO_FOLDERS),
    status,
  );
  return { element, update };
}
