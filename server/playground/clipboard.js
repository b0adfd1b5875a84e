// This module copies text to the clipboard, even on plain HTTP, where there is no `navigator.clipboard`.

import { addElement } from "./dom.js";

const FEEDBACK_MS = 1500;

// This remembers each button's usual label while the button says "Copied". The label is not kept in an
// attribute, because `patchChildren` replaces an element whose attributes have changed.
const labels = new WeakMap();

// Copies the text, and says on the button whether that worked.
export async function copyToClipboard(text, button) {
  let copied;
  try {
    await navigator.clipboard.writeText(text);
    copied = true;
  } catch {
    copied = copyBySelecting(text);
  }
  if (!labels.has(button)) labels.set(button, button.textContent);
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = labels.get(button)), FEEDBACK_MS);
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = addElement(document.body, "textarea", "offscreen");
  field.value = text;
  field.readOnly = true; // A phone would otherwise open its keyboard.
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}
