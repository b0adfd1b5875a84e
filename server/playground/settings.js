// This module keeps the controls for the settings in step with `state.fields`, which has their values by name.

import { byId } from "./dom.js";
import { state, saveTabAndDraw } from "./store.js";

const controls = document.querySelectorAll("aside :is(input, textarea, select), .switch input");

export function initSettings() {
  for (const control of controls) {
    state.fields[control.name] ??= control.value;
    control.addEventListener("input", () => {
      state.fields[control.name] = control.value;
      saveTabAndDraw();
    });
  }
  showFields();
  byId("sampling").addEventListener("submit", (event) => event.preventDefault());
}

export function setFields(fields) {
  Object.assign(state.fields, fields);
  showFields();
  saveTabAndDraw();
}

// Returns the settings that are saved with a chat, and come back when it is opened.
export function chatSettings() {
  const { key, view, ...fields } = state.fields;
  return fields;
}

// Returns true if every sampling setting is valid. Otherwise the browser points out the invalid one.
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
