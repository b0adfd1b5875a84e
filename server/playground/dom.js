// These helpers build the page, and update it without losing the user's focus or selection.

export function byId(id) {
  return document.getElementById(id);
}

export function addElement(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

export function addButton(parent, label, action) {
  const button = addElement(parent, "button", "", label);
  button.type = "button";
  onPress(button, (event) => {
    // The first click of a double click may have moved another button under the pointer.
    if (event.detail <= 1) action(button);
  });
  return button;
}

// Calls `action` when the button is clicked, unless `setEnabled` has disabled it.
export function onPress(button, action) {
  button.addEventListener("click", (event) => {
    if (button.getAttribute("aria-disabled") !== "true") action(event);
  });
}

// This sets aria-disabled, because a button loses the keyboard's focus when it is `disabled`.
export function setEnabled(button, enabled) {
  button.setAttribute("aria-disabled", String(!enabled));
}

// Sets an element's text. A selection survives in the part before the first difference.
export function setText(element, text) {
  if (element.firstChild) patchText(element.firstChild, text);
  else if (text) element.append(text);
}

// Updates the children of `target` to match those of `source`, and keeps every node that already matches.
// The text of a button is left alone, because it may be showing "Copied" for the moment.
export function patchChildren(target, source) {
  const present = [...target.childNodes];
  const wanted = [...source.childNodes];
  for (const [index, node] of wanted.entries()) {
    const old = present[index];
    if (!old) target.append(node);
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (!haveSameTagAndAttributes(old, node)) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") patchChildren(old, node);
  }
  for (const extra of present.slice(wanted.length)) extra.remove();
}

function haveSameTagAndAttributes(first, second) {
  return first.cloneNode(false).isEqualNode(second.cloneNode(false));
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let prefixLength = 0;
  while (prefixLength < old.length && old[prefixLength] === text[prefixLength]) prefixLength += 1;
  node.replaceData(prefixLength, old.length - prefixLength, text.slice(prefixLength));
}
