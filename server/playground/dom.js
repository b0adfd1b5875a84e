// Small helpers for building the page, and for changing it without disturbing the user.

export function byId(id) {
  return document.getElementById(id);
}

export function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

export function addButton(parent, label, action) {
  const button = add(parent, "button", "", label);
  button.type = "button";
  onPress(button, (event) => {
    // The first click of a double click may have moved another button under the pointer.
    if (event.detail <= 1) action(button);
  });
  return button;
}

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

// Makes the children of `target` like those of `source`, and keeps every node that already fits.
// A button keeps its label, which may be saying "Copied".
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
  let shared = 0;
  while (shared < old.length && old[shared] === text[shared]) shared += 1;
  node.replaceData(shared, old.length - shared, text.slice(shared));
}
