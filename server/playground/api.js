// Talking to the server. Each error says what happened, and what to do.

const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";
const LOST = "The connection to the server was lost. Check that it is running, then regenerate.";

export const key = () => document.getElementById("key").value.trim();

export async function call(path, body, signal) {
  if (/[^ -~]/.test(key())) throw new Error("An API key has only plain ASCII characters. Check the API key field.");
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(advice(response.status, problem.text ?? problem.error?.message, path));
}

function advice(status, message, path) {
  if (status === 401) {
    return key() ? "That API key is wrong. Correct it in the API key field." : "This server needs a key. Enter it in the API key field.";
  }
  const sizes = /it has (.+) tokens, and the context holds (\d+)/.exec(message);
  if (!sizes) return message ?? `The server answered ${status}. Check that it is running, then try again.`;
  const way = path.includes("chat") ? "Delete earlier messages, shorten this one, or Clear the chat." : "Shorten it.";
  return `This is too long: it has ${sizes[1]} tokens, and the context holds ${sizes[2]}. ${way}`;
}

async function* lines(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const part = await reader.read().catch((error) => {
      throw signal.aborted ? error : new Error(LOST);
    });
    if (part.done) return;
    const whole = (held + part.value).split("\n");
    held = whole.pop();
    yield* whole.map((line) => line.replace(/^data: /, "")).filter((line) => line.startsWith("{"));
  }
}

// Both routes' lines, as { text, reasoning, tokens, ending }. A token is [id, text, logprob].
export async function* generate({ path, body }, signal) {
  let ending;
  for await (const line of lines(await call(path, body, signal), signal)) {
    const data = JSON.parse(line);
    if (data.error || data.error_code) throw new Error(data.error?.message ?? data.text);
    const choice = data.choices?.[0];
    const scores = choice?.logprobs?.content ?? [];
    ending = (choice ?? data).finish_reason;
    yield choice
      ? { text: choice.delta.content, reasoning: choice.delta.reasoning_content, tokens: scores.map((s) => [s.id, s.token, s.logprob]), ending }
      : { text: data.text, tokens: [[data.token_id, data.text, data.logprob]], ending };
  }
  if (!ending) throw new Error(LOST);
}
