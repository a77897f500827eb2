// Start a build, watch it, and activate the result.

import { json, lines } from "../api.js";
import { field, fill, form, h, latest, note, select } from "../dom.js";
import { NO_FOLDERS, skippedPhotos, watchJob } from "../parts/jobs.js";
import { findBank, link, loadBanks, state } from "../state.js";

const RECIPES = ["parts", "balanced", "published"];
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

export function buildSection(onBuilt, activate) {
  const section = (...children) =>
    h("section.card.stack", { "aria-label": "Build a bank" }, h("h2", "Build a bank"), ...children);
  if (!state.access.admin) return section(note("Building and activating need an admin key."));
  if (!state.access.folders)
    return section(note(`${NO_FOLDERS} Or run \`tokencx banks build FOLDER\` there.`));
  const [builds, problems] = [h("div.stack"), h("div")];

  function watch(id) {
    const place = h("div.stack");
    builds.prepend(place);
    latest(place, async (signal) => {
      const job = await watchJob(id, place, signal);
      if (job.failed)
        place.append(
          skippedPhotos(await lines(job.results_url, { query: { limit: 100 } }), job.failed),
        );
      if (job.state !== "finished" || job.model !== state.model) return;
      const { edition } = state;
      await loadBanks();
      if (state.edition !== edition) onBuilt();
      if (!state.banks.some(({ name, active }) => name === job.bank && !active)) return;
      const onclick = async (event) => {
        await activate(job.bank);
        if (findBank()?.name === job.bank)
          event.target.replaceWith(h("span.tag", `Activated ${job.bank}`));
      };
      place.append(
        h(
          "div.row",
          h("button.primary", { onclick }, `Activate ${job.bank}`),
          h("a", { href: link("banks", { bank: job.bank }) }, "See its concepts"),
        ),
      );
    })();
  }

  const start = latest(problems, async (_, values) => {
    const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== ""));
    const job = await json(`banks/${state.model}/builds`, { json: given });
    fill(problems);
    watch(job.id);
  });

  // A build outlives the page, so those under way are picked up again, and the newest too.
  latest(problems, async () => {
    const { jobs } = await json("jobs", { query: { limit: 1000 } });
    const known = jobs.filter(({ kind }) => kind === "build");
    for (const job of known.filter((job, at) => at === 0 || !job.ended_at).reverse()) watch(job.id);
  })();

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
  return section(
    hint,
    form(
      "form.row.ends",
      start,
      field("Folder", h("input", { name: "folder", required: true })),
      field(
        "New bank's name",
        h("input", {
          name: "name",
          required: true,
          maxlength: 64,
          pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]*",
          title: "Letters, digits, dots, dashes and underscores",
        }),
      ),
      field("Kind", kind),
      options,
      h("button.primary", { type: "submit" }, "Start build"),
    ),
    problems,
    builds,
  );
}
