// This module draws the body of a reply, either as text or as tokens. A model's output enters the page
// only as plain text, or as HTML that the server has rendered from Markdown and sanitized.

import { copyToClipboard } from "./clipboard.js";
import { addElement, patchChildren, setText } from "./dom.js";
import { highlight } from "./highlight.js";
import { renderMarkdown } from "./markdown.js";

const VISIBLE_SPACES = { " ": "·", "\n": "↵", "\t": "→", "\r": "␍" };

export class ReplyView {
  constructor({ role, given }) {
    this.element = document.createElement("div");
    this.element.className = `turn ${role}`;
    this.reasoning = addElement(this.element, "details", "reasoning");
    addElement(this.reasoning, "summary", "", "Reasoning");
    this.reasoningText = addElement(this.reasoning, "div", "plain");
    this.text = addElement(this.element, "div", "text");
    if (role === "raw") addElement(this.text, "span", "given", given);
    this.markdown = addElement(this.text, "div", "markdown");
    this.markdown.addEventListener("click", copyCode);
    this.plain = addElement(this.text, "span", "plain");
    this.tokens = addElement(this.element, "div", "tokens");
    this.html = "";
  }

  draw(turn, asTokens) {
    const tokens = turn.tokens ?? []; // A chat drops its tokens when storage is full.
    const showsTokens = asTokens && tokens.length > 0;
    this.tokens.hidden = !showsTokens;
    this.markdown.hidden = showsTokens;
    this.plain.hidden = showsTokens;
    this.reasoning.hidden = showsTokens || !turn.reasoning;
    if (showsTokens) {
      for (const token of tokens.slice(this.tokens.childElementCount)) addToken(this.tokens, token);
    } else {
      this.drawText(turn);
    }
  }

  drawText(turn) {
    setText(this.reasoningText, turn.reasoning ?? "");
    const { html, rest } = turn.role === "raw" ? { html: "", rest: turn.content } : renderMarkdown(turn);
    setText(this.plain, rest);
    if (html === this.html) return;
    this.html = html;
    const fresh = document.createElement("div");
    fresh.innerHTML = html;
    for (const code of fresh.querySelectorAll("pre > code")) decorateCode(code);
    patchChildren(this.markdown, fresh);
  }
}

// Highlights a code block and adds its Copy button, in a bar above the code so that it covers none of it.
function decorateCode(code) {
  const language = code.className.replace(/^language-/, "");
  const bar = document.createElement("div");
  bar.className = "code-bar";
  bar.dataset.language = language;
  addElement(bar, "button", "", "Copy code").type = "button";
  code.before(bar);
  highlight(code, language);
}

function copyCode(event) {
  if (!event.target.matches(".code-bar button")) return;
  const code = event.target.closest("pre").querySelector("code");
  copyToClipboard(code.textContent.replace(/\n$/, ""), event.target);
}

function addToken(parent, [id, text, logprob]) {
  const visible = text.replace(/[ \n\t\r]/g, (space) => VISIBLE_SPACES[space]);
  const probability = Math.exp(logprob);
  const token = addElement(parent, "span", "token", visible || "∅");
  token.dataset.note = `${id} · ${percent(probability)}`;
  token.title = `Token ${id}, probability ${percent(probability)}`;
  token.style.setProperty("--unsure", `${70 * (1 - probability)}%`);
}

function percent(probability) {
  const value = 100 * probability;
  if (value < 0.01) return "<0.01%";
  return `${value < 1 ? value.toPrecision(1) : value.toFixed(0)}%`;
}
