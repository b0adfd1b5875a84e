// This module shows which models and adapters the server has. It asks again whenever the server may
// have been restarted with another model.

import { ApiKeyError, UnreachableError, fetchJson } from "./api.js";
import { addElement, byId, setText } from "./dom.js";
import { errors, setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { retryMarkdown } from "./markdown.js";
import { setFields } from "./settings.js";
import { currentTurns, state } from "./store.js";

const HEALTH_INTERVAL_MS = 3000;

// Once the server has answered, this is { version, models }.
let served = null;
// Refreshes are numbered, so that a slow answer cannot overwrite a newer one.
let latestRefresh = 0;
let wasHealthy = true;

export function initModel() {
  byId("key").addEventListener("change", refreshModel);
  byId("chosen-model").addEventListener("change", showChosenModel);
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) refreshModel();
  });
  refreshModel();
  setTimeout(watchHealth, HEALTH_INTERVAL_MS);
}

// This polls /health rather than /info, which would write a line to the server's log each time.
async function watchHealth() {
  if (!document.hidden) {
    const response = await fetch("health").catch(() => null);
    const isHealthy = Boolean(response?.ok);
    if (isHealthy !== wasHealthy) refreshModel();
    wasHealthy = isHealthy;
  }
  setTimeout(watchHealth, HEALTH_INTERVAL_MS);
}

export async function refreshModel() {
  latestRefresh += 1;
  const thisRefresh = latestRefresh;
  let info, models;
  try {
    [info, models] = await Promise.all([fetchJson("info"), fetchJson("v1/models")]);
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    if (error instanceof UnreachableError) wasHealthy = false;
    // If the last request failed for the same reason, its error is dropped. It would otherwise stay
    // on the page after the server has recovered.
    const hasSameCause = errors.request?.message === error.message || errors.request instanceof ApiKeyError;
    if (hasSameCause) setError("request", null);
    setError("server", error);
    return;
  }
  if (thisRefresh !== latestRefresh) return;
  if (errors.server) retryMarkdown();
  if (errors.request instanceof ApiKeyError) setError("request", null);
  setError("server", null);
  const answer = { version: info.version, models: describeModels(info, models.data) };
  if (JSON.stringify(answer) === JSON.stringify(served)) return;
  served = answer;
  showChosenModel();
  const hasBegunChat = currentTurns().length > 0 || state.drafts.chat !== "";
  if (lacksChatTemplate() && !hasBegunChat) setFields({ mode: "raw" });
}

// Returns what /info says of each model, with the `name` and the `adapters` that /v1/models gives it.
function describeModels(info, cards) {
  const names = cards.filter((card) => !card.parent).map((card) => card.id);
  return (info.models ?? [info]).map((model, index) => {
    const adapters = cards.filter((card) => card.parent === names[index]).map((card) => card.id);
    return { ...model, name: names[index], adapters };
  });
}

function chatModels() {
  return served.models.filter((model) => model.task === "generate");
}

function chosenModel() {
  if (!served) return undefined;
  return chatModels().find((model) => model.name === state.fields.model) ?? chatModels()[0] ?? served.models[0];
}

// Shows the model that the settings name. They may come from an earlier server, so a model or an adapter
// that this one lacks is deselected.
export function showChosenModel() {
  const model = chosenModel();
  if (!model) return;
  setText(byId("model"), model.model);
  byId("model").title = model.model;

  const { dtype, device, runner, kernels, context_length: context } = model;
  const details = Object.entries({ version: served.version, dtype, device, runner, kernels, context });
  for (const { task, name } of served.models) {
    if (task !== "generate") details.push([task === "embed" ? "embedder" : "reranker", name]);
  }
  byId("details").replaceChildren();
  for (const [name, value] of details) {
    addElement(byId("details"), "dt", "", name);
    addElement(byId("details"), "dd", "", value);
  }

  const hasChoice = chatModels().length > 1;
  const name = hasChoice ? model.name : "";
  const adapter = model.adapters.includes(state.fields.adapter) ? state.fields.adapter : "";
  byId("chosen-model").replaceChildren(...optionsFor(chatModels().map((each) => each.name), name));
  byId("models").hidden = !hasChoice;
  byId("adapter").replaceChildren(new Option("None", ""), ...optionsFor(model.adapters, adapter));
  byId("adapters").hidden = model.adapters.length === 0;
  if (name !== state.fields.model || adapter !== state.fields.adapter) setFields({ model: name, adapter });
  requestDraw();
}

function optionsFor(names, selected) {
  return names.map((name) => new Option(name, name, false, name === selected));
}

export function takesImages() {
  return Boolean(chosenModel()?.takes_images);
}

// Returns false if an adapter is selected, because an adapter may bring its own chat template.
function lacksChatTemplate() {
  const model = chosenModel();
  return model?.task === "generate" && model.chat_template === "none" && !state.fields.adapter;
}

export function drawModel() {
  byId("no-template").hidden = !lacksChatTemplate();
}
