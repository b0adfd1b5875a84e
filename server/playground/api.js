// Talking to the server. Each error says what happened, and what to do.

import { state } from "./store.js";

const LOST = "The connection to the server was lost. Check that it is running, then regenerate.";

// The API key is missing or wrong.
export class KeyError extends Error {}

export class UnreachableError extends Error {
  message = "The server cannot be reached. Check that it is running, then try again.";
}

export function apiKey() {
  return (state.fields.key ?? "").trim();
}

// Makes a GET request, or with a body a POST request. Any status but success is thrown.
export async function call(path, body, signal) {
  const key = apiKey();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key has only plain ASCII characters. Check the key.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal });
  } catch (error) {
    throw signal?.aborted ? error : new UnreachableError();
  }
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "That API key is wrong. Correct it below." : "This server needs a key. Enter it below.");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Error(advice(response.status, problem.text ?? problem.error?.message, path));
}

export async function callForJson(path, body) {
  const response = await call(path, body);
  return response.json();
}

function advice(status, message, path) {
  const sizes = /it has (.+) tokens, and the context holds (\d+)/.exec(message);
  if (!sizes) return message ?? `The server answered ${status}. Check that it is running, then try again.`;
  const remedy = path.includes("chat") ? "Delete earlier messages, shorten this one, or start a new chat." : "Shorten it.";
  return `This is too long: it has ${sizes[1]} tokens, and the context holds ${sizes[2]}. ${remedy}`;
}

// Yields each JSON object of a stream of server-sent events or of NDJSON.
async function* jsonLines(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const chunk = await reader.read().catch((error) => {
      throw signal.aborted ? error : new Error(LOST);
    });
    if (chunk.done) return;
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      const data = line.replace(/^data: /, "");
      if (data.startsWith("{")) yield JSON.parse(data);
    }
  }
}

// Yields the deltas of either route as { text, reasoning, tokens, ending }.
// A token is [id, text, logprob].
export async function* generate({ path, body }, signal) {
  const response = await call(path, body, signal);
  let ending;
  for await (const data of jsonLines(response, signal)) {
    if (data.error || data.error_code) throw new Error(data.error?.message ?? data.text);
    const delta = data.choices ? chatDelta(data.choices[0]) : rawDelta(data);
    ending = delta.ending;
    yield delta;
  }
  if (!ending) throw new Error(LOST);
}

function chatDelta({ delta, logprobs, finish_reason: ending }) {
  const tokens = (logprobs?.content ?? []).map((score) => [score.id, score.token, score.logprob]);
  return { text: delta.content ?? "", reasoning: delta.reasoning_content ?? "", tokens, ending };
}

function rawDelta({ token_id: id, text, logprob, finish_reason: ending }) {
  return { text, reasoning: "", tokens: [[id, text, logprob]], ending };
}
