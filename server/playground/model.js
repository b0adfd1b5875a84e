// This module shows which model and adapters the server has. It asks again whenever the server may
// have been restarted with another model.

import { ApiKeyError, UnreachableError, fetchJson } from "./api.js";
import { addElement, byId, setText } from "./dom.js";
import { errors, setError } from "./errors.js";
import { retryMarkdown } from "./markdown.js";
import { setFields } from "./settings.js";
import { currentTurns, state } from "./store.js";

const HEALTH_INTERVAL_MS = 3000;

// Once the server has answered, this is { info, adapters }.
let served = null;
// Refreshes are numbered, so that a slow answer cannot overwrite a newer one.
let latestRefresh = 0;
let wasHealthy = true;

export function initModel() {
  byId("key").addEventListener("change", refreshModel);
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
  // The first model in the list is the base model.
  const adapters = models.data.slice(1).map((model) => model.id);
  if (JSON.stringify({ info, adapters }) !== JSON.stringify(served)) showModel(info, adapters);
}

function showModel(info, adapters) {
  served = { info, adapters };
  setText(byId("model"), info.model);
  byId("model").title = info.model;

  const { version, dtype, device, runner, kernels, context_length: context } = info;
  byId("details").replaceChildren();
  for (const [name, value] of Object.entries({ version, dtype, device, runner, kernels, context })) {
    addElement(byId("details"), "dt", "", name);
    addElement(byId("details"), "dd", "", value);
  }

  const options = adapters.map((name) => new Option(name, name, false, name === state.fields.adapter));
  byId("adapter").replaceChildren(new Option("None", ""), ...options);
  byId("adapters").hidden = adapters.length === 0;
  dropUnknownAdapter();

  const hasBegunChat = currentTurns().length > 0 || state.drafts.chat !== "";
  if (lacksChatTemplate() && !hasBegunChat) setFields({ mode: "raw" });
}

// Deselects the adapter if the server lacks it. The stored setting may come from an earlier server.
export function dropUnknownAdapter() {
  const { adapter } = state.fields;
  if (served && adapter && !served.adapters.includes(adapter)) setFields({ adapter: "" });
}

// Returns false if an adapter is selected, because an adapter may bring its own chat template.
function lacksChatTemplate() {
  return served?.info.chat_template === "none" && !state.fields.adapter;
}

export function drawModel() {
  byId("no-template").hidden = !lacksChatTemplate();
}
