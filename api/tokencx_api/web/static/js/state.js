// What the views share.

import { json } from "./api.js";

export const state = {
  access: {},
  models: [], // the names of those that are ready
  model: null,
  headless: false,
  activation: null,
  multiLabel: false,
  digest: null, // of the chosen model
  methods: [],
  banks: [], // of the chosen model
  saved: [], // the chosen model's saved concepts
  edition: 0, // rises whenever an answer on the page may have gone stale
};

/** Keeps what was read about `model`, unless another has been chosen meanwhile. */
function keep(model, facts) {
  if (model !== state.model) return;
  for (const [name, value] of Object.entries(facts)) {
    if (JSON.stringify(value) !== JSON.stringify(state[name])) state.edition += 1;
    state[name] = value;
  }
}

export async function loadBanks() {
  const { model } = state;
  keep(model, { banks: (await json(`banks/${model}`)).banks });
}

export const readyNames = (models) =>
  models.filter((model) => model.state === "ready").map(({ name }) => name);

/** A model may be probed or replaced, and concepts saved, while the page is open. */
export async function loadModel() {
  const { model } = state;
  const [{ models }, { methods }, { concepts }] = await Promise.all(
    ["models", "methods", `concepts/${model}`].map((path) => json(path)),
  );
  const { has_head, activation, multi_label, digest } =
    models.find(({ name }) => name === model) ?? {};
  state.models = readyNames(models);
  keep(model, {
    headless: has_head === false,
    activation,
    multiLabel: multi_label,
    digest,
    methods,
    saved: concepts,
  });
}

/** The bank of that name, if there is one. With no name, the active one. */
export const findBank = (name) =>
  state.banks.find((bank) => (name ? bank.name === name : bank.active));

export const EVERY_CLASS = -1; // the one class of a bank for all photos

export const link = (view, query) =>
  `#${view}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined))}`;
