// What the views share: the caller's rights, the served models, and the facts of the chosen one.

import { json, server } from "./api.js";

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
function keep({ model, ...facts }) {
  if (model !== state.model) return;
  for (const [name, value] of Object.entries(facts)) {
    if (JSON.stringify(value) !== JSON.stringify(state[name])) state.edition += 1;
    state[name] = value;
  }
}

/** A model's banks or saved concepts. A model that has been removed has none. */
export async function listOf(kind, model, signal) {
  try {
    return (await json(`${kind}/${model}`, { signal }))[kind];
  } catch (error) {
    if (error.code === "unknown_model") return [];
    throw error;
  }
}

export async function loadBanks() {
  const { model } = state;
  keep({ model, banks: await listOf("banks", model) });
}

/** Reads the server's models, and keeps the names of those that are ready. */
export async function loadModels(signal) {
  const { models } = await json("models", { signal });
  const ready = models.filter((model) => model.state === "ready").map(({ name }) => name);
  const hasChanged = String(ready) !== String(state.models);
  state.models = ready;
  if (hasChanged) server.dispatchEvent(new Event("models"));
  return models;
}

/** Reads the facts of any model, under the names that `state` has for those of the chosen one. */
export async function factsOf(model, signal) {
  const [models, { methods }, banks, saved] = await Promise.all([
    loadModels(signal),
    json("methods", { signal }),
    listOf("banks", model, signal),
    listOf("concepts", model, signal),
  ]);
  const { has_head, activation, multi_label, digest } =
    models.find(({ name }) => name === model) ?? {};
  const head = { headless: has_head === false, activation, multiLabel: multi_label };
  return { model, ...head, digest, methods, banks, saved };
}

/** A model may be added or replaced, and concepts saved, while the page is open. */
export const loadModel = async () => keep(await factsOf(state.model));

/** The bank of that name, if there is one. With no name, the active one. */
export const findBank = (name, { banks } = state) =>
  banks.find((bank) => (name ? bank.name === name : bank.active));

export const EVERY_CLASS = -1; // the one class of a bank for all photos

export const link = (view, query) =>
  `#${view}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined))}`;
