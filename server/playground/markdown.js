// This module has the server render a reply's Markdown as HTML.
// A growing reply is rendered a few times a second.

import { fetchJson } from "./api.js";
import { requestDraw } from "./frame.js";

const RENDER_INTERVAL_MS = 120;
const MAX_LENGTH = 50_000; // The /markdown route takes no more characters than this.

// This maps a reply's id to its latest rendering, in which `html` was rendered from the text `source`.
const renderings = new Map();

// Returns the `html` that has been rendered so far, and the `rest` of the reply, to be shown as plain text.
// If the reply has grown, this also requests a new rendering, and the page is redrawn when that arrives.
export function renderMarkdown({ id, content }) {
  if (!renderings.has(id)) renderings.set(id, { source: "", html: "", isBusy: false, hasFailed: false });
  const rendering = renderings.get(id);
  const isStale = awaitsRendering({ id, content });
  if (isStale && !rendering.isBusy) requestRendering(rendering, content.slice(0, MAX_LENGTH));
  // The newest words wait for their rendering, or they would flicker between two styles.
  const holdsBack = isStale && rendering.html !== "";
  return { html: rendering.html, rest: holdsBack ? "" : content.slice(rendering.source.length) };
}

// Returns true if a reply's latest text has yet to be rendered.
export function awaitsRendering({ id, content }) {
  const rendering = renderings.get(id);
  return rendering !== undefined && !rendering.hasFailed && rendering.source !== content.slice(0, MAX_LENGTH);
}

// Allows failed renderings to be tried again. Call this when the server is reachable again.
export function retryMarkdown() {
  for (const rendering of renderings.values()) rendering.hasFailed = false;
}

async function requestRendering(rendering, source) {
  rendering.isBusy = true;
  try {
    const { html } = await fetchJson("markdown", JSON.stringify({ text: source.toWellFormed() }));
    Object.assign(rendering, { source, html });
  } catch {
    rendering.hasFailed = true;
  }
  requestDraw();
  setTimeout(() => {
    rendering.isBusy = false;
    requestDraw();
  }, RENDER_INTERVAL_MS);
}
