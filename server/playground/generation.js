// Asking for a reply, and receiving it. A tab has one request in flight at a time.

import { generate } from "./api.js";
import { setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { refreshModel } from "./model.js";
import { buildRequest } from "./request.js";
import { chatFields, settingsAreValid } from "./settings.js";
import { newId } from "./storage.js";
import { chatChanged, currentTurns, state } from "./store.js";
import { turnsOf, withTurns } from "./thread.js";

const CLOCK_MS = 1000; // between drawings of how long the first token is taking

// The timings of this page's replies, by the turn's id: { sent, firstToken, lastToken }.
export const timings = new Map();

export function userTurn(content) {
  return { id: newId(), role: "user", content };
}

// Answers the last turn of `history`. The thread becomes that history and the reply.
export function answerChat(history) {
  const reply = newReply("assistant");
  return run(history, reply, [...history, reply]);
}

// Continues a raw prompt. Raw turns are independent, so only the one at `index` is replaced.
export function continuePrompt(prompt, index) {
  const reply = { ...newReply("raw"), given: prompt };
  return run([userTurn(prompt)], reply, currentTurns().toSpliced(index, 1, reply));
}

// Resolves once the request in flight, if any, has ended and its chat is saved.
export function stop() {
  state.request?.controller.abort();
  return state.request?.ended;
}

function newReply(role) {
  return { id: newId(), role, content: "", reasoning: "", tokens: [], ending: "unfinished" };
}

// Resolves to true if any token came. If none did, the thread is put back as it was.
async function run(history, reply, turns) {
  if (state.request || !settingsAreValid()) return false;
  const { chat } = state;
  const { mode } = state.fields;
  const before = chat.threads[mode];
  const controller = new AbortController();
  let end;
  const ended = new Promise((resolve) => (end = resolve));
  state.request = { chat, mode, reply, controller, ended };
  chat.threads[mode] = withTurns(before, turns);
  chat.fields = chatFields();
  chatChanged(chat);
  setError("request", null);

  try {
    await receive(buildRequest(history), reply, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) reply.ending = "stopped";
    else setError("request", error);
  }

  const answered = reply.tokens.length > 0;
  if (!answered && turnsOf(chat.threads[mode]).includes(reply)) chat.threads[mode] = before;
  state.request = null;
  chatChanged(chat);
  end();
  refreshModel();
  return answered;
}

async function receive(request, reply, signal) {
  const timing = { sent: performance.now() };
  timings.set(reply.id, timing);
  const clock = setInterval(requestDraw, CLOCK_MS);
  try {
    for await (const delta of generate(request, signal)) {
      reply.content += delta.text;
      reply.reasoning += delta.reasoning;
      reply.tokens.push(...delta.tokens);
      reply.ending = delta.ending ?? reply.ending;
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
  if (state.request) chatChanged(state.request.chat);
}

document.addEventListener("visibilitychange", savePartialReply);
window.addEventListener("pagehide", savePartialReply);
