// This module builds the request that the page's settings describe, and writes it as a curl command.

import { apiKey } from "./api.js";
import { state } from "./store.js";

const NUMBER_FIELDS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens"];
const WHOLE_NUMBER = /^\s*-?\d+\s*$/;

// Returns { path, body }. The last turn of `history` is the message or raw prompt to be answered.
export function buildRequest(history) {
  const { fields } = state;
  const isChat = fields.mode === "chat";
  const body = isChat ? chatBody(history, fields.system) : { prompt: history.at(-1).content, logprobs: 0 };
  body.model = fields.adapter || fields.model || undefined;
  for (const name of NUMBER_FIELDS) {
    if (fields[name] !== "") body[name] = Number(fields[name]);
  }
  return { path: isChat ? "v1/chat/completions" : "generate_stream", body: toJson(body, fields.seed) };
}

function chatBody(history, system) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { role, content, images, reasoning } of history) {
    const parts = images && contentParts(images, content);
    messages.push({ role, content: parts ?? content, reasoning_content: reasoning || undefined });
  }
  return { messages, stream: true, logprobs: true };
}

function contentParts(images, text) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

// A seed may have more digits than a JavaScript number holds, so it is written in as text.
function toJson(body, seed) {
  const json = JSON.stringify(body);
  if (!WHOLE_NUMBER.test(seed)) return json;
  return `${json.slice(0, -1)},"seed":${BigInt(seed)}}`;
}

// Returns a curl command for the request. People share such commands, so it reads the API key from a
// variable instead of containing it. If the variable is unset, the shell reports that.
export function curlCommand({ path, body }) {
  const words = ["curl -N", shellQuote(new URL(path, location.href).href)];
  if (apiKey()) words.push('-H "Authorization: Bearer ${TOKENWELL_API_KEY:?set it to your API key}"');
  words.push("-d", shellQuote(body));
  return words.join(" ");
}

function shellQuote(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
