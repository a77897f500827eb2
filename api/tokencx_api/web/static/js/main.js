// Asks for a key if one is needed, waits for a model, and shows the view that the address names.

import { forgetKey, json, server, setKey } from "./api.js";
import { auditView } from "./audit/view.js";
import { banksView } from "./banks/view.js";
import { failure, field, fill, form, h, latest, note, once, pause, select } from "./dom.js";
import { explainView } from "./explain/view.js";
import { findBank, loadModel, loadModels, state } from "./state.js";

const MODEL = "tokencx-model";
const [session, trouble, notice, place] = ["session", "trouble", "notice", "view"].map((id) =>
  document.getElementById(id),
);
const makers = new Map([
  ["explain", explainView],
  ["banks", banksView],
  ["audit", auditView],
]);
const views = new Map();

const route = latest(notice, async (signal) => {
  if (!state.model) return;
  const { name, query } = readAddress();
  await loadModel();
  const linked = await linkedModel(query, signal);
  signal.throwIfAborted();
  if (linked !== state.model && state.models.includes(linked)) return chooseModel(linked);
  fill(notice);
  drawSession();
  for (const tab of document.querySelectorAll(".top nav a"))
    tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  if (!views.has(name)) views.set(name, makers.get(name)());
  const view = views.get(name);
  if (!view.element.isConnected) fill(place, view.element);
  view.show(query);
});

function readAddress() {
  const [asked, query] = location.hash.slice(1).split("?");
  const name = makers.has(asked) ? asked : "explain";
  return { name, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** The model that the address names, or else one that has the bank that it names. */
async function linkedModel({ model, bank }, signal) {
  if (model || !bank || findBank(bank)) return model;
  const { banks } = await json("banks", { signal });
  return banks.find((each) => each.name === bank && state.models.includes(each.model))?.model;
}

function chooseModel(model) {
  sessionStorage.setItem(MODEL, model);
  state.model = model;
  state.edition += 1;
  return route();
}

function drawSession() {
  const onchange = ({ target }) => {
    // The model, the bank and the class in the address belong to the model that is left.
    const { name, query } = readAddress();
    if (query.model || query.bank || name === "banks") history.pushState(null, "", `#${name}`);
    chooseModel(target.value);
  };
  const names = [...new Set([...state.models, state.model])].map((name) => [name, name]);
  fill(
    session,
    field("Model", select(names, state.model, { onchange, "data-key": "model" })),
    state.access.keys && h("button", { onclick: forgetKey }, "Forget key"),
  );
}

function askForKey(wasRefused) {
  const input = h("input", { name: "key", type: "password", required: true, autocomplete: "off" });
  const submit = ({ key }) => {
    setKey(key.trim());
    start(true);
  };
  state.model = null;
  state.access = {};
  route.cancel();
  for (const name of ["banks", "audit"]) views.delete(name); // they offer what the old key could do
  fill(session);
  fill(notice);
  fill(
    place,
    form(
      "form.card.stack.gate",
      submit,
      h("h2", "This server needs an API key"),
      h("p.quiet", "Ask whoever runs it. The key stays in this tab, until you close it."),
      wasRefused && failure("That key is not known."),
      field("API key", input),
      h("button.primary", { type: "submit" }, "Continue"),
    ),
  );
  input.focus();
}

async function readyModels(signal) {
  const models = await loadModels(signal);
  if (state.models.length) return state.models;
  const say = ({ name, reason }) =>
    reason
      ? failure(`${name} is not ready. ${reason}`)
      : note(`${name} is loading. The page starts as soon as it is ready.`);
  fill(notice, models.length ? models.map(say) : note("Waiting for a worker to start."));
  await pause(2);
  return readyModels(signal);
}

const start = latest(notice, async (signal, isRetry) => {
  state.access = await json("web/access", { signal });
  if (!state.access.allowed) return askForKey(isRetry);
  fill(place);
  const models = await readyModels(signal);
  await chooseModel(models.find((name) => name === sessionStorage.getItem(MODEL)) ?? models[0]);
});

let told = null;
server.addEventListener("trouble", ({ detail }) => {
  if (detail !== told) fill(trouble, detail && failure(`${detail} The page keeps trying.`));
  told = detail;
});
server.addEventListener("refused", () => state.access.allowed && askForKey(false));
server.addEventListener("models", () => state.model && drawSession());
// A model may be added while the page is open. The menu is brought up to date before it is used.
const lookForModels = once(h("div"), (signal) => state.model && loadModels(signal));
addEventListener("focus", () => lookForModels());
session.addEventListener("pointerenter", () => lookForModels());
addEventListener("hashchange", () => route());
document.querySelector(".top nav").addEventListener("click", ({ target }) => {
  if (target.hash && target.hash === location.hash) route();
});
start(false);
