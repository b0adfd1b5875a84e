// The composer is the message box, its buttons, and the line that shows the speed of the latest reply.

import { apiKey } from "./api.js";
import { attachments, setAttachments } from "./attachments.js";
import { copyToClipboard } from "./clipboard.js";
import { byId, onPress, setEnabled, setText } from "./dom.js";
import { requestDraw } from "./frame.js";
import { requestChatReply, requestRawCompletion, stopGeneration, timings, userTurn } from "./generation.js";
import { buildRequest, curlCommand } from "./request.js";
import { currentTurns, state, saveTabAndDraw } from "./store.js";
import { scrollToEnd } from "./turns.js";

const PLACEHOLDERS = {
  chat: "Message. Enter sends; Shift+Enter starts a line.",
  raw: "Text to continue. Ctrl+Enter sends.",
};

const box = byId("prompt");
let showsApiKeyHint = false;

export function initComposer() {
  showDraft();
  box.addEventListener("input", () => {
    state.drafts[state.fields.mode] = box.value;
    saveTabAndDraw();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    const plainEnterSends = state.fields.mode === "chat" && !event.shiftKey;
    if (!event.ctrlKey && !event.metaKey && !plainEnterSends) return;
    event.preventDefault();
    send();
  });
  for (const choice of document.getElementsByName("mode")) choice.addEventListener("change", showDraft);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) stopGeneration();
  });
  // Send and Stop are two buttons, so that a Stop that comes too late cannot send.
  onPress(byId("send"), send);
  onPress(byId("stop"), stopGeneration);
  onPress(byId("curl"), copyAsCurl);
}

export function drawComposer() {
  showDraft();
  box.placeholder = PLACEHOLDERS[state.fields.mode];
  setEnabled(byId("send"), !state.request);
  setEnabled(byId("stop"), Boolean(state.request));
  setText(byId("speed"), describeSpeed());
  byId("key-variable").hidden = !showsApiKeyHint;
}

function showDraft() {
  const draft = state.drafts[state.fields.mode];
  if (box.value !== draft) box.value = draft;
}

function setDraft(mode, text) {
  state.drafts[mode] = text;
  showDraft();
  saveTabAndDraw();
}

// Returns true if there is something to send. White space alone is a valid raw prompt, but not a message.
function hasDraft() {
  if (state.fields.mode === "raw") return box.value !== "";
  return box.value.trim() !== "" || attachments().length > 0;
}

async function send() {
  if (state.request || !hasDraft()) return;
  const text = box.value;
  showsApiKeyHint = false;
  scrollToEnd();
  if (state.fields.mode === "raw") {
    requestRawCompletion(text, currentTurns().length);
    return;
  }
  const images = attachments();
  setDraft("chat", "");
  setAttachments([]);
  const answered = await requestChatReply([...currentTurns(), userTurn(text, images)]);
  if (answered) return;
  // No reply came, so the message goes back into the box, ahead of anything typed in the meantime.
  setAttachments([...images, ...attachments()]);
  const typedSince = state.drafts.chat;
  setDraft("chat", typedSince ? `${text}\n${typedSince}` : text);
}

// Copies the request that Send would make or, with nothing typed, the one that made the last reply.
function copyAsCurl() {
  const turns = currentTurns();
  const last = turns.at(-1);
  let history;
  if (hasDraft() || !last) history = [...turns, userTurn(box.value, attachments())];
  else if (last.role === "raw") history = [userTurn(last.given)];
  else history = turns.slice(0, -1);
  copyToClipboard(curlCommand(buildRequest(history)), byId("curl"));
  showsApiKeyHint = apiKey() !== "";
  requestDraw();
}

// Describes the speed of the newest reply on the page. Only replies since the page loaded have timings.
function describeSpeed() {
  const timed = currentTurns().filter((turn) => timings.has(turn.id));
  timed.sort((first, second) => timings.get(first.id).sent - timings.get(second.id).sent);
  const reply = timed.at(-1);
  if (!reply) return "";
  const { sent, firstToken, lastToken } = timings.get(reply.id);
  if (firstToken === undefined) {
    if (state.request?.reply !== reply) return "";
    return `Waiting ${Math.floor((performance.now() - sent) / 1000)} s`;
  }
  const count = reply.tokens?.length ?? 0;
  const parts = [`First token ${(firstToken - sent).toFixed(0)} ms`];
  if (count > 1 && lastToken > firstToken) {
    const rate = (1000 * (count - 1)) / (lastToken - firstToken);
    parts.push(`${rate.toFixed(0)} tokens/s`);
  }
  if (count > 0) parts.push(count === 1 ? "1 token" : `${count} tokens`);
  return parts.join(" · ");
}
