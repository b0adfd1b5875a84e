// Having the server render replies as HTML. A growing reply is rendered a few times a second.

import { callForJson } from "./api.js";
import { requestDraw } from "./frame.js";

const PAUSE_MS = 120; // between renderings of one reply
const MAX_LENGTH = 50_000; // the limit of the /markdown route

// The latest rendering of each reply, by its turn's id. `source` is the text that `html` stands for.
const renderings = new Map();

// Returns the HTML that there is so far, and the `rest` of the reply, to be shown as plain text.
// If the HTML is behind, a new rendering is started, and a drawing follows when it arrives.
export function renderMarkdown({ id, content }) {
  if (!renderings.has(id)) renderings.set(id, { source: "", html: "", isBusy: false, hasFailed: false });
  const rendering = renderings.get(id);
  const source = content.slice(0, MAX_LENGTH);
  const isBehind = source !== rendering.source && !rendering.hasFailed;
  if (isBehind && !rendering.isBusy) update(rendering, source);
  // The newest words wait for their rendering, or they would flicker between two styles.
  const holdsBack = isBehind && rendering.html !== "";
  return { html: rendering.html, rest: holdsBack ? "" : content.slice(rendering.source.length) };
}

// Lets the renderings that failed be tried again, now that the server answers.
export function retryMarkdown() {
  for (const rendering of renderings.values()) rendering.hasFailed = false;
}

async function update(rendering, source) {
  rendering.isBusy = true;
  try {
    const { html } = await callForJson("markdown", JSON.stringify({ text: source.toWellFormed() }));
    Object.assign(rendering, { source, html });
  } catch {
    rendering.hasFailed = true;
  }
  requestDraw();
  setTimeout(() => {
    rendering.isBusy = false;
    requestDraw();
  }, PAUSE_MS);
}
