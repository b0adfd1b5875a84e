// This module highlights code. It only splits the text into text nodes and spans, so the text stays the same.
// The page does this rather than the server, where lexing a growing reply several times a second
// would hold the GIL that the engine needs.

import { addElement } from "./dom.js";
import { grammarFor } from "./languages.js";

// This caches one combined regular expression for each grammar.
const scanners = new Map();

export function highlight(code, language) {
  const grammar = grammarFor(language);
  if (!grammar) return;
  const text = code.textContent;
  code.replaceChildren();
  let consumed = 0;
  for (const match of text.matchAll(scannerFor(grammar))) {
    const kind = kindOf(match, grammar);
    if (!kind) continue;
    if (match.index > consumed) code.append(text.slice(consumed, match.index));
    addElement(code, "span", `code-${kind}`, match[0]);
    consumed = match.index + match[0].length;
  }
  if (consumed < text.length) code.append(text.slice(consumed));
}

// Returns a regular expression in which each rule is a named group.
// Where several match at one place, the first one wins.
function scannerFor(grammar) {
  if (!scanners.has(grammar)) {
    const groups = [];
    for (const [kind, patterns] of Object.entries(grammar.rules)) {
      groups.push(`(?<${kind}>${patterns.map((pattern) => pattern.source).join("|")})`);
    }
    scanners.set(grammar, new RegExp(groups.join("|"), "gmu"));
  }
  return scanners.get(grammar);
}

// Returns the kind of a match, or null for a word that gets no color.
function kindOf(match, grammar) {
  const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
  if (kind !== "word") return kind;
  const word = grammar.ignoresCase ? match[0].toLowerCase() : match[0];
  if (grammar.keywords.has(word)) return "keyword";
  const isCalled = match.input[match.index + match[0].length] === "(";
  return isCalled ? "name" : null;
}
