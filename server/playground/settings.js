// The settings' controls. `state.fields` holds the value of each, by its name.

import { byId } from "./dom.js";
import { state, tabChanged } from "./store.js";

const controls = document.querySelectorAll("aside :is(input, textarea, select), .switch input");

export function startSettings() {
  for (const control of controls) {
    state.fields[control.name] ??= control.value;
    control.addEventListener("input", () => {
      state.fields[control.name] = control.value;
      tabChanged();
    });
  }
  showFields();
  byId("sampling").addEventListener("submit", (event) => event.preventDefault());
}

export function setFields(fields) {
  Object.assign(state.fields, fields);
  showFields();
  tabChanged();
}

// Returns the settings that are saved with a chat, and come back when it is opened.
export function chatFields() {
  const { key, view, ...fields } = state.fields;
  return fields;
}

// If a setting is out of range, the browser points to it.
export function settingsAreValid() {
  return byId("sampling").reportValidity();
}

function showFields() {
  for (const control of controls) {
    const value = state.fields[control.name];
    if (control.type === "radio") control.checked = control.value === value;
    else if (control.value !== value) control.value = value;
  }
}
