// What the server serves. It is asked again whenever it may have been restarted with another model.

import { KeyError, UnreachableError, callForJson } from "./api.js";
import { add, byId, setText } from "./dom.js";
import { errors, setError } from "./errors.js";
import { retryMarkdown } from "./markdown.js";
import { setFields } from "./settings.js";
import { currentTurns, state } from "./store.js";

const HEALTH_INTERVAL_MS = 3000;

let shown = null; // { info, adapters }
let latestRefresh = 0;
let wasHealthy = true;

export function startModel() {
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
    [info, models] = await Promise.all([callForJson("info"), callForJson("v1/models")]);
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    if (error instanceof UnreachableError) wasHealthy = false;
    // A request that failed for the same reason needs no error that would outlast this one.
    if (errors.request?.message === error.message || errors.request instanceof KeyError) setError("request", null);
    setError("server", error);
    return;
  }
  if (thisRefresh !== latestRefresh) return;
  if (errors.server) retryMarkdown();
  if (errors.request instanceof KeyError) setError("request", null);
  setError("server", null);
  const adapters = models.data.slice(1).map((model) => model.id);
  if (JSON.stringify({ info, adapters }) !== JSON.stringify(shown)) showModel(info, adapters);
}

function showModel(info, adapters) {
  shown = { info, adapters };
  setText(byId("model"), info.model);
  byId("model").title = info.model;

  const { version, dtype, device, runner, kernels, context_length: context } = info;
  byId("details").replaceChildren();
  for (const [name, value] of Object.entries({ version, dtype, device, runner, kernels, context })) {
    add(byId("details"), "dt", "", name);
    add(byId("details"), "dd", "", value);
  }

  const options = adapters.map((name) => new Option(name, name, false, name === state.fields.adapter));
  byId("adapter").replaceChildren(new Option("None", ""), ...options);
  byId("adapters").hidden = adapters.length === 0;
  dropUnknownAdapter();

  const hasBegunChat = currentTurns().length > 0 || state.drafts.chat !== "";
  if (lacksChatTemplate() && !hasBegunChat) setFields({ mode: "raw" });
}

// The stored choice may date from a server that had other adapters.
export function dropUnknownAdapter() {
  const { adapter } = state.fields;
  if (shown && adapter && !shown.adapters.includes(adapter)) setFields({ adapter: "" });
}

// An adapter may bring a template of its own.
function lacksChatTemplate() {
  return shown?.info.chat_template === "none" && !state.fields.adapter;
}

export function drawModel() {
  byId("no-template").hidden = !lacksChatTemplate();
}
