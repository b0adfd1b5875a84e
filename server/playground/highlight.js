// Colouring code. The text is only cut into text nodes and spans, so it stays exactly as it is.
// The page does this rather than the server, where lexing a growing reply several times a second
// would hold the GIL that the engine needs.

import { add } from "./dom.js";
import { grammarFor } from "./languages.js";

const scanners = new Map(); // one regular expression for each grammar

export function highlight(code, language) {
  const grammar = grammarFor(language);
  if (!grammar) return;
  const text = code.textContent;
  code.replaceChildren();
  let done = 0;
  for (const match of text.matchAll(scannerFor(grammar))) {
    const kind = kindOf(match, grammar);
    if (!kind) continue;
    if (match.index > done) code.append(text.slice(done, match.index));
    add(code, "span", `code-${kind}`, match[0]);
    done = match.index + match[0].length;
  }
  if (done < text.length) code.append(text.slice(done));
}

// Each rule becomes a named group. Where several match at one place, the first one wins.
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

// Returns the kind of a match, or null for a word that gets no colour.
function kindOf(match, grammar) {
  const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
  if (kind !== "word") return kind;
  const word = grammar.ignoresCase ? match[0].toLowerCase() : match[0];
  if (grammar.keywords.has(word)) return "keyword";
  const isCalled = match.input[match.index + match[0].length] === "(";
  return isCalled ? "name" : null;
}
