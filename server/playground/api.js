// This module makes the requests to the server. The errors that it throws are shown to the user,
// so each message says what happened and what to do about it.

import { state } from "./store.js";

const NOT_PRINTABLE_ASCII = /[^ -~]/;
// This finds both sizes in the server's error for a prompt that is longer than the context.
const CONTEXT_ERROR = /it has (.+) tokens, and the context holds (\d+)/;
const CONNECTION_LOST = "The connection to the server was lost. Check that it is running, then regenerate.";

// The API key is missing or wrong.
export class ApiKeyError extends Error {}

export class UnreachableError extends Error {
  message = "The server cannot be reached. Check that it is running, then try again.";
}

export function apiKey() {
  return (state.fields.key ?? "").trim();
}

// Makes a POST request if there is a body, and a GET request otherwise. Throws on an error status.
async function fetchOrThrow(path, body, signal) {
  const key = apiKey();
  if (NOT_PRINTABLE_ASCII.test(key)) throw new ApiKeyError("An API key has only plain ASCII characters. Check the key.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal });
  } catch (error) {
    throw signal?.aborted ? error : new UnreachableError();
  }
  if (response.ok) return response;
  if (response.status === 401) {
    throw new ApiKeyError(key ? "That API key is wrong. Correct it below." : "This server needs a key. Enter it below.");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Error(errorMessage(response.status, problem.text ?? problem.error?.message, path));
}

export async function fetchJson(path, body) {
  const response = await fetchOrThrow(path, body);
  return response.json();
}

function errorMessage(status, message, path) {
  const sizes = CONTEXT_ERROR.exec(message);
  if (!sizes) return message ?? `The server answered ${status}. Check that it is running, then try again.`;
  const [, promptTokens, contextLength] = sizes;
  const remedy = path.includes("chat") ? "Delete earlier messages, shorten this one, or start a new chat." : "Shorten it.";
  return `This is too long: it has ${promptTokens} tokens, and the context holds ${contextLength}. ${remedy}`;
}

// Yields each JSON object of a stream of server-sent events or of NDJSON.
async function* jsonLines(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const chunk = await reader.read().catch((error) => {
      throw signal.aborted ? error : new Error(CONNECTION_LOST);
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

// Streams a reply from /v1/chat/completions or /generate_stream, and yields each delta in one form:
// { text, reasoning, tokens, finishReason }. Each of the tokens is an array of [id, text, logprob].
export async function* streamReply({ path, body }, signal) {
  const response = await fetchOrThrow(path, body, signal);
  let finishReason;
  for await (const data of jsonLines(response, signal)) {
    if (data.error || data.error_code) throw new Error(data.error?.message ?? data.text);
    const delta = data.choices ? chatDelta(data.choices[0]) : rawDelta(data);
    finishReason = delta.finishReason;
    yield delta;
  }
  if (!finishReason) throw new Error(CONNECTION_LOST);
}

function chatDelta({ delta, logprobs, finish_reason: finishReason }) {
  const tokens = (logprobs?.content ?? []).map((score) => [score.id, score.token, score.logprob]);
  return { text: delta.content ?? "", reasoning: delta.reasoning_content ?? "", tokens, finishReason };
}

function rawDelta({ token_id: id, text, logprob, finish_reason: finishReason }) {
  return { text, reasoning: "", tokens: [[id, text, logprob]], finishReason };
}
