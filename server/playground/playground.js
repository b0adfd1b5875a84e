import { call, generate, key } from "./api.js";
import { save, state } from "./store.js";
import { add, button, copy, showReply } from "./turns.js";

const $ = (id) => document.getElementById(id);
const mode = () => document.querySelector("[name=mode]:checked").value;
const turns = () => state.turns[mode()];
const fields = () => document.querySelectorAll("aside :is(input, textarea, select), [type=radio]");
const NOTES = {
  length: "This reply was cut at its limit. Raise New tokens, or shorten the chat, then regenerate.",
  stopped: "Stopped.",
  unfinished: "This reply was interrupted. Regenerate to try again.",
};

let running = null; // the AbortController of the request in flight
let update = () => {}; // of the reply in flight

function keep() {
  for (const field of fields()) {
    if (field.type === "radio" ? field.checked : field.id !== "adapter" || field.value) {
      state.fields[field.name || field.id] = field.value;
    }
  }
  if (!save()) $("error").textContent ||= "The browser will not store this chat, so a reload would lose it.";
}

// `history` ends with what is to be answered.
function request(history) {
  const chat = mode() === "chat";
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const messages = history.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  const body = chat
    ? { messages: [...system, ...messages], stream: true, logprobs: true }
    : { prompt: history.at(-1).content, logprobs: 0 };
  body.model = $("adapter").value || undefined;
  const { seed, ...numbers } = Object.fromEntries(new FormData($("sampling")));
  for (const [name, value] of Object.entries(numbers)) if (value !== "") body[name] = Number(value);
  // A seed may have more digits than a JavaScript number holds.
  const exact = /^\s*-?\d+\s*$/.test(seed) ? `,"seed":${BigInt(seed)}}` : "}";
  return { path: chat ? "v1/chat/completions" : "generate_stream", body: JSON.stringify(body).slice(0, -1) + exact };
}

function following(change) {
  const log = $("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (follows) log.scrollTop = log.scrollHeight;
}

function draw() {
  $("log").replaceChildren();
  turns().forEach(drawTurn);
  $("log").ariaBusy = Boolean(running);
  $("send").textContent = running ? "Stop" : "Send";
  $("undo").hidden = Boolean(running) || state.undo?.mode !== mode();
  $("prompt").placeholder =
    mode() === "chat" ? "Message. Enter sends; Shift+Enter starts a line." : "Text to continue. Ctrl+Enter sends.";
  keep();
}

function drawTurn(turn, index) {
  const row = add($("log"), "div", `row ${turn.role === "user" ? "mine" : ""}`);
  if (turn.edited !== undefined) return drawEditor(row, turn, index);
  const element = add(row, "div", `turn ${turn.role}`, turn.role === "user" ? turn.content : "");
  const inFlight = running?.reply === turn;
  if (turn.role !== "user") {
    const own = showReply(element, turn, following);
    own();
    if (inFlight) update = own;
  }
  if (NOTES[turn.ending] && !inFlight) add(row, "p", "note", NOTES[turn.ending]);
  if (running) return;
  const actions = add(row, "div", "actions");
  if (turn.role === "user") {
    button(actions, "Edit", () => {
      turn.edited = turn.content;
      draw();
      $("log").querySelector(`.row:nth-child(${index + 1}) textarea`).focus();
    });
    button(actions, "Delete", () => replaceTurns(turns().toSpliced(index, 2)));
    return;
  }
  button(actions, "Copy", (self) => copy(turn.content, self));
  button(actions, "Regenerate", () => answer(turn.given ? [{ content: turn.given }] : turns().slice(0, index), index));
}

function drawEditor(row, turn, index) {
  const editor = Object.assign(add(row, "textarea", "editor", turn.edited), { ariaLabel: "Edited message" });
  editor.addEventListener("input", () => (turn.edited = editor.value));
  const actions = add(row, "div", "actions");
  button(actions, "Cancel", () => {
    delete turn.edited;
    draw();
  });
  button(actions, "Save and resend", async () => {
    const content = turn.edited;
    if (!content || !(await answer([...turns().slice(0, index), { role: "user", content }], index))) return;
    delete turn.edited; // Undo brings it back as it was
    keep();
  });
}

function replaceTurns(others) {
  if (turns().length || others.length) state.undo = turns().length ? { mode: mode(), turns: turns() } : null;
  state.turns[mode()] = others;
  draw();
}

function showSpeed(sent, first, count) {
  const rate = count > 1 ? ` · ${((1000 * (count - 1)) / (performance.now() - first)).toFixed(0)} tokens/s` : "";
  $("speed").value = `First token ${(first - sent).toFixed(0)} ms${rate} · ${count} tokens`;
}

// Replaces the turns from `index` on. If no token comes, all is as it was, and this gives false.
async function answer(history, index) {
  if (running || !$("sampling").reportValidity()) return false;
  const [own, before, sent] = [mode(), turns(), performance.now()];
  const reply = { role: own === "chat" ? "assistant" : "raw", content: "", reasoning: "", tokens: [], ending: "unfinished" };
  if (own === "raw") reply.given = history[0].content;
  const asked = request(history);
  running = Object.assign(new AbortController(), { reply });
  state.turns[own] = own === "chat" ? [...history, reply] : before.toSpliced(index, 1, reply);
  const undo = state.undo;
  state.undo = index < before.length ? { mode: own, turns: before } : null;
  $("error").textContent = "";
  draw();
  $("log").scrollTop = $("log").scrollHeight;
  let first;
  try {
    for await (const part of generate(asked, running.signal)) {
      reply.content += part.text ?? "";
      reply.reasoning += part.reasoning ?? "";
      reply.tokens.push(...part.tokens);
      reply.ending = part.ending ?? reply.ending;
      if (reply.tokens.length) showSpeed(sent, (first ??= performance.now()), reply.tokens.length);
      following(update);
    }
  } catch (error) {
    if (running.signal.aborted) reply.ending = "stopped";
    else $("error").textContent = error.message;
  }
  running = null;
  if (!first && state.turns[own].includes(reply)) [state.turns[own], state.undo] = [before, undo];
  following(draw);
  return Boolean(first);
}

async function send() {
  const [own, content] = [mode(), $("prompt").value];
  if (running || !content) return;
  if (own === "raw") return void answer([{ content }], turns().length);
  setDraft(own, "");
  if (!(await answer([...turns(), { role: "user", content }], turns().length))) {
    setDraft(own, [content, state.drafts[own]].filter(Boolean).join("\n"));
  }
}

function setDraft(own, text) {
  state.drafts[own] = text;
  $("prompt").value = state.drafts[mode()];
  keep();
}

function copyAsCurl() {
  const [content, last] = [$("prompt").value, turns().at(-1)];
  const again = last?.given ? [{ content: last.given }] : turns().slice(0, -1);
  const { path, body } = request(content || !last ? [...turns(), { role: "user", content }] : again);
  const header = key() ? ' -H "Authorization: Bearer $TOKENWELL_API_KEY"' : "";
  copy(`curl -N ${new URL(path, location.href)}${header} -d '${body.replaceAll("'", "'\\''")}'`, $("curl"));
}

async function showModel() {
  try {
    const [info, models] = await Promise.all(["info", "v1/models"].map(async (path) => (await call(path)).json()));
    $("model").textContent = info.model;
    $("error").textContent = "";
    $("details").replaceChildren();
    const { version, dtype, device, runner, kernels, context_length: context } = info;
    for (const [name, value] of Object.entries({ version, dtype, device, runner, kernels, context })) {
      add($("details"), "dt", "", name);
      add($("details"), "dd", "", value);
    }
    const options = models.data.map(({ id }, n) => new Option(n ? id : "None", id, false, id === state.fields.adapter));
    $("adapter").replaceChildren(...options);
    $("adapters").hidden = options.length < 2;
    if (info.chat_template === "none" && options.length < 2) document.querySelector("[name=mode][value=raw]").click();
    if (turns().length) following(draw); // with a new key, Markdown can be rendered
  } catch (error) {
    $("error").textContent = error.message;
  }
}

$("compose").addEventListener("submit", (event) => event.preventDefault());
$("sampling").addEventListener("submit", (event) => event.preventDefault());
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) return; // the second half of a double click
  if (running) running.abort();
  else send();
});
$("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (mode() === "chat" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  send();
});
$("prompt").addEventListener("input", () => (state.drafts[mode()] = $("prompt").value));
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
document.addEventListener("input", keep);
document.addEventListener("visibilitychange", keep);
window.addEventListener("pagehide", keep);
for (const choice of document.getElementsByName("mode")) {
  choice.addEventListener("change", () => {
    $("prompt").value = state.drafts[mode()];
    draw();
  });
}
$("clear").addEventListener("click", () => {
  running?.abort();
  $("error").textContent = $("speed").value = "";
  replaceTurns([]);
});
$("undo").addEventListener("click", () => replaceTurns(state.undo.turns));
$("curl").addEventListener("click", copyAsCurl);
$("key").addEventListener("change", showModel);

for (const field of fields()) {
  const saved = state.fields[field.name || field.id];
  if (field.type === "radio") field.checked = saved ? saved === field.value : field.defaultChecked;
  else field.value = saved ?? field.value;
}
$("prompt").value = state.drafts[mode()];
following(draw);
showModel();
