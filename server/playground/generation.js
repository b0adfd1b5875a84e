// This module requests a reply and streams it into the chat. A tab has at most one request in flight.

import { streamReply } from "./api.js";
import { setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { refreshModel } from "./model.js";
import { buildRequest } from "./request.js";
import { chatSettings, settingsAreValid } from "./settings.js";
import { newId } from "./storage.js";
import { saveChatAndDraw, currentTurns, state } from "./store.js";
import { turnsOf, withTurns } from "./thread.js";

// The page is redrawn this often even if no token arrives, so that the waiting time counts up.
const WAITING_REDRAW_MS = 1000;

// This maps the id of each reply that this page requested to its times: { sent, firstToken, lastToken }.
export const timings = new Map();

export function userTurn(content, images = []) {
  const turn = { id: newId(), role: "user", content };
  return images.length > 0 ? { ...turn, images } : turn;
}

// Requests a reply to the last turn of `history`. The thread then holds that history and the reply.
export function requestChatReply(history) {
  const reply = newReply("assistant");
  return runRequest(history, reply, [...history, reply]);
}

// Requests a completion of a raw prompt. Raw turns are independent, so only the one at `index` is replaced.
export function requestRawCompletion(prompt, index) {
  const reply = { ...newReply("raw"), given: prompt };
  return runRequest([userTurn(prompt)], reply, currentTurns().toSpliced(index, 1, reply));
}

// Resolves once the request in flight, if any, has ended and its chat is saved.
export function stopGeneration() {
  state.request?.controller.abort();
  return state.request?.ended;
}

function newReply(role) {
  return { id: newId(), role, content: "", reasoning: "", tokens: [], ending: "unfinished" };
}

// Sends `history` to the server and streams the answer into `reply`, while the thread shows `turns`.
// Resolves to true if any token arrived. If none did, the thread is put back as it was.
async function runRequest(history, reply, turns) {
  if (state.request || !settingsAreValid()) return false;
  const { chat } = state;
  const { mode } = state.fields;
  const previousThread = chat.threads[mode];
  const controller = new AbortController();
  let markEnded;
  const ended = new Promise((resolve) => (markEnded = resolve));
  state.request = { chat, mode, reply, controller, ended };
  chat.threads[mode] = withTurns(previousThread, turns);
  chat.fields = chatSettings();
  saveChatAndDraw(chat);
  setError("request", null);

  try {
    await receive(buildRequest(history), reply, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) reply.ending = "stopped";
    else setError("request", error);
  }

  const answered = reply.tokens.length > 0;
  if (!answered && turnsOf(chat.threads[mode]).includes(reply)) chat.threads[mode] = previousThread;
  state.request = null;
  saveChatAndDraw(chat);
  markEnded();
  refreshModel();
  return answered;
}

async function receive(request, reply, signal) {
  const timing = { sent: performance.now() };
  timings.set(reply.id, timing);
  const clock = setInterval(requestDraw, WAITING_REDRAW_MS);
  try {
    for await (const delta of streamReply(request, signal)) {
      reply.content += delta.text;
      reply.reasoning += delta.reasoning;
      reply.tokens.push(...delta.tokens);
      reply.ending = delta.finishReason ?? reply.ending;
      if (delta.tokens.length > 0) {
        timing.lastToken = performance.now();
        timing.firstToken ??= timing.lastToken;
      }
      requestDraw();
    }
  } finally {
    clearInterval(clock);
  }
}

// A reply is saved when it starts and ends, and also whenever the page may be about to close.
function savePartialReply() {
  if (state.request) saveChatAndDraw(state.request.chat);
}

document.addEventListener("visibilitychange", savePartialReply);
window.addEventListener("pagehide", savePartialReply);
