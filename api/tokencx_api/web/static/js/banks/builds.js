// Start a build, watch it, and activate the result.

import { json } from "../api.js";
import { field, fill, form, h, latest, note, once, section, select, starter } from "../dom.js";
import { filledIn, NO_FOLDERS, pathInput } from "../parts/folders.js";
import { leftOut, nameInput, recentJobs, watchJob } from "../parts/jobs.js";
import { findBank, link, loadBanks, state } from "../state.js";

const LISTED = 5; // of the builds that have ended
const RECIPES = ["smooth_parts", "parts", "balanced", "published"];
const KINDS = [
  ["token_cx", "Token-CX"],
  ["place", "PLACE, label-free"],
];
const OBJECTIVES = [
  ["gram", "Gram"],
  ["plain", "Plain"],
  ["kl", "KL, needs a head"],
];
const SCOPES = [
  ["", "By the folders' names"],
  ["classes", "One for each class"],
  ["all", "One for all photos"],
];

/** `update` follows a change of the model, or of its active bank. */
export function buildSection(onBuilt, activate) {
  const offers = new Map(); // for each finished build, the place of its buttons
  const holding = (...children) => ({
    element: section("Build a bank", children),
    update: () => state.access.admin && state.access.folders && update(),
  });
  if (!state.access.admin) return holding(note("Building and activating need an admin key."));
  if (!state.access.folders)
    return holding(note(`${NO_FOLDERS} Or run \`tokencx banks build FOLDER\` there.`));
  const [builds, problems] = [h("div.stack"), h("div")];

  let listedModel;

  function update() {
    if (listedModel !== state.model) listBuilds();
    for (const [{ model, bank: name }, place] of offers) {
      const bank = model === state.model && findBank(name);
      const offer = bank?.active
        ? h("span.tag", `Activated ${name}`)
        : h("button.primary", { onclick: () => activate(name) }, `Activate ${name}`);
      const attributes = {
        href: link("banks", { model, bank: name }),
        onclick: () => scrollTo(0, 0),
      };
      fill(place, Boolean(bank) && [offer, h("a", attributes, "See its concepts")]);
    }
  }

  function watch(id) {
    const place = h("div.stack");
    builds.prepend(place);
    latest(place, async (signal) => {
      const job = await watchJob(id, place, signal);
      place.append(...job.notes.map(note), await leftOut(job, signal));
      if (job.state !== "finished") return;
      offers.set(job, place.appendChild(h("div.row")));
      await loadBanks();
      onBuilt();
    })();
  }

  const start = once(problems, async (_, values) => {
    const job = await json(`banks/${state.model}/builds`, { json: filledIn(values) });
    fill(problems);
    watch(job.id);
  });

  // A build outlives the page, so the chosen model's are picked up again.
  const listBuilds = latest(problems, async (signal) => {
    listedModel = state.model;
    offers.clear();
    fill(builds);
    const { jobs } = await recentJobs(["build"], signal, { model: listedModel });
    for (const job of jobs.filter((job, at) => at < LISTED || !job.ended_at).reverse())
      watch(job.id);
  });

  const number = (name, placeholder, max) =>
    h("input", { name, placeholder, max, min: 1, type: "number" });
  const [hint, options] = [h("p.quiet"), h("div.row.ends")];
  const kind = select(KINDS, state.headless ? "place" : "token_cx", {
    name: "kind",
    onchange: drawOptions,
  });

  function drawOptions() {
    const isPlace = kind.value === "place";
    const recipes = RECIPES.map((name) => [name, name]);
    fill(
      hint,
      isPlace
        ? "From any folder of photos on the server. If its folders are named after the model's classes, each class gets concepts of its own."
        : "From a folder on the server that holds one folder for each class, named by synset, index or label.",
    );
    fill(
      options,
      field("Concepts a class", number("rank", isPlace ? "default" : 4, 128)),
      field("Photos a class", number("per_class", isPlace ? "default" : 100, 1e6)),
      isPlace
        ? [
            field("Objective", select(OBJECTIVES, "gram", { name: "objective" })),
            field("Scope", select(SCOPES, "", { name: "scope" })),
          ]
        : field("Recipe", select(recipes, RECIPES[0], { name: "recipe" })),
    );
  }

  drawOptions();
  return holding(
    hint,
    form(
      "form.row.ends",
      start,
      field("Folder", pathInput({ name: "folder", required: true })),
      field("New bank's name", nameInput()),
      field("Kind", kind),
      options,
      h(
        "label.row.ticked",
        h("input", { type: "checkbox", name: "suggest_names", value: "true" }),
        "Then suggest names",
      ),
      starter("button.primary", { type: "submit" }, "Start build"),
    ),
    problems,
    builds,
  );
}
