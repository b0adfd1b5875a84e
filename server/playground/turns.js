// Showing a turn. A model's text enters the page as text, or as the server's sanitised Markdown.

import { call } from "./api.js";

const REST_MS = 120; // between renderings of a reply that is still growing
const rendered = new WeakMap(); // for each turn, the longest start of its text that has HTML

export function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

export function button(parent, label, action) {
  const element = Object.assign(add(parent, "button", "", label), { type: "button" });
  element.addEventListener("click", () => action(element));
  return element;
}

export async function copy(text, element) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    return void prompt("Copy this:", text); // a page on plain HTTP has no clipboard
  }
  element.dataset.label ??= element.textContent;
  element.textContent = "Copied";
  setTimeout(() => (element.textContent = element.dataset.label), 1500);
}

function percent(probability) {
  const value = 100 * probability;
  return value < 0.01 ? "<0.01%" : `${value < 1 ? value.toPrecision(1) : value.toFixed(0)}%`;
}

function addToken(parent, [id, text, logprob]) {
  const visible = text.replace(/[ \n\t\r]/g, (space) => ({ " ": "·", "\n": "↵", "\t": "→", "\r": "␍" })[space]);
  const token = add(parent, "span", "token", visible || "∅");
  token.title = token.dataset.note = `${id} · ${percent(Math.exp(logprob))}`;
  token.style.setProperty("--unsure", `${70 * (1 - Math.exp(logprob))}%`);
}

// Gives a function that brings the element up to date. `changing` wraps each later change.
export function showReply(element, turn, changing) {
  const thoughts = add(element, "details", "thoughts");
  add(thoughts, "summary", "", "Reasoning");
  const reasoning = add(thoughts, "div", "plain");
  const text = add(element, "div", "text");
  if (turn.given) add(text, "span", "given", turn.given);
  const [html, rest] = [add(text, "div", "markdown"), add(text, "span", "plain")];
  const tokens = add(element, "div", "tokens");
  let shown = "", busy = false;

  function show() {
    const known = rendered.get(turn);
    if (known && known.text !== shown) {
      shown = known.text;
      html.innerHTML = known.html;
      for (const code of html.querySelectorAll("pre > code")) {
        button(code.parentElement, "Copy code", (self) => copy(code.textContent.replace(/\n$/, ""), self));
      }
    }
    rest.textContent = busy && shown ? "" : turn.content.slice(shown.length);
  }

  async function render() {
    busy = true;
    try {
      while (turn.content !== (rendered.get(turn)?.text ?? "")) {
        const source = turn.content;
        const answer = await (await call("markdown", JSON.stringify({ text: source.toWellFormed() }))).json();
        rendered.set(turn, { text: source, html: answer.html });
        changing(show);
        if (turn.content !== source) await new Promise((done) => setTimeout(done, REST_MS));
      }
      busy = false;
    } catch {
      busy = null; // the rest stays plain text
      changing(show);
    }
  }

  return function update() {
    thoughts.hidden = !turn.reasoning;
    reasoning.textContent = turn.reasoning;
    for (const token of (turn.tokens ?? []).slice(tokens.childElementCount)) addToken(tokens, token);
    if (busy === false && !turn.given) render();
    show();
  };
}
