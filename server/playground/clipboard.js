// Copying text, also on plain HTTP, where a page has no `navigator.clipboard`.

import { add } from "./dom.js";

const FEEDBACK_MS = 1500;

// Each button's own label. It is no attribute, because a drawing replaces an element whose attributes changed.
const labels = new WeakMap();

// Copies the text, and says on the button whether that worked.
export async function copy(text, button) {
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
  const field = add(document.body, "textarea", "offscreen");
  field.value = text;
  field.readOnly = true; // so that a phone does not open its keyboard
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}
