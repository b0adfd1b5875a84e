// Model output reaches the page only through textContent, so it is never read as markup.

const $ = (id) => document.getElementById(id);
const isChat = () => document.querySelector("[name=mode]:checked").value === "chat";

let history = [];
let lastBody = null;
let running = null; // the AbortController of the request in flight

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  if (response.status === 401) throw new Error("This server needs its API key.");
  throw new Error(problem.text ?? problem.error?.message ?? `The server answered ${response.status}.`);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const whole = (held + part.value).split("\n");
    held = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

function requestBody() {
  const text = $("prompt").value;
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const body = isChat() ? { messages: [...system, ...history, { role: "user", content: text }] } : { prompt: text };
  for (const [name, value] of new FormData($("sampling"))) {
    if (value !== "") body[name] = Number(value);
  }
  return body;
}

function showToken(turn, line) {
  const log = $("log");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  const probability = Math.exp(line.logprob);
  const token = add(turn, "span", "token", line.text);
  token.title = token.dataset.note = `${line.token_id} · ${(100 * probability).toFixed(0)}%`;
  token.style.setProperty("--unsure", `${70 * (1 - probability)}%`);
  if (following) log.scrollTop = log.scrollHeight;
}

function showSpeed(sent, first, count) {
  const rate = count > 1 ? ` · ${((1000 * (count - 1)) / (performance.now() - first)).toFixed(0)} tokens/s` : "";
  $("speed").value = `First token ${(first - sent).toFixed(0)} ms${rate} · ${count} tokens`;
}

async function stream(body, turn) {
  const sent = performance.now();
  const options = { method: "POST", body: JSON.stringify({ ...body, logprobs: 0 }), signal: running.signal };
  let first, count = 0;
  for await (const line of lines(await call("generate_stream", options))) {
    if (line.error_code) throw new Error(line.text);
    first ??= performance.now();
    showToken(turn, line);
    showSpeed(sent, first, ++count);
  }
}

async function send() {
  const text = $("prompt").value;
  if (!text || !$("sampling").reportValidity()) return;
  const body = (lastBody = requestBody());
  const question = body.messages && add($("log"), "div", "turn user", text);
  const turn = add($("log"), "div", question ? "turn assistant" : "turn raw");
  if (question) $("prompt").value = "";
  else add(turn, "span", "given", text);
  $("log").scrollTop = $("log").scrollHeight;
  $("error").textContent = "";
  $("send").textContent = "Stop";
  $("log").ariaBusy = true;
  running = new AbortController();
  try {
    await stream(body, turn);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
  running = null;
  $("send").textContent = "Send";
  $("log").ariaBusy = false;
  if (!turn.querySelector(".token")) {
    turn.remove();
    question?.remove();
    $("prompt").value ||= text;
  } else if (question && turn.isConnected) {
    history.push({ role: "user", content: text }, { role: "assistant", content: turn.textContent });
  }
}

async function copyAsCurl() {
  const body = $("prompt").value || !lastBody ? requestBody() : lastBody;
  const key = $("key").value ? ' -H "Authorization: Bearer $TOKENWELL_API_KEY"' : "";
  const data = JSON.stringify(body).replaceAll("'", "'\\''");
  const command = `curl -N ${new URL("generate_stream", location.href)}${key} -d '${data}'`;
  if (!navigator.clipboard) return void prompt("Copy this command:", command); // plain HTTP has none
  await navigator.clipboard.writeText(command);
  $("curl").textContent = "Copied";
  setTimeout(() => ($("curl").textContent = "Copy as curl"), 1500);
}

function clear() {
  running?.abort();
  history = [];
  $("log").replaceChildren();
  $("error").textContent = $("speed").value = "";
  $("prompt").placeholder = isChat()
    ? "Message. Enter sends; Shift+Enter starts a line."
    : "Text to continue. Ctrl+Enter sends.";
}

async function showModel() {
  try {
    const info = await (await call("info")).json();
    $("model").textContent = info.model;
    $("error").textContent = "";
    $("details").replaceChildren();
    const { dtype, device, runner, kernels, context_length: context } = info;
    for (const [name, value] of Object.entries({ dtype, device, runner, kernels, context })) {
      add($("details"), "dt", "", name);
      add($("details"), "dd", "", value);
    }
    if (info.chat_template === "none") document.querySelector("[name=mode][value=raw]").click();
  } catch (error) {
    $("error").textContent = error.message;
  }
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
$("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  if (!running) send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
for (const mode of document.getElementsByName("mode")) mode.addEventListener("change", clear);
$("clear").addEventListener("click", clear);
$("curl").addEventListener("click", copyAsCurl);
$("key").addEventListener("change", showModel);

clear();
showModel();
