// This module shows errors above the message box. While an error is about the API key, the input for
// the key moves from the settings to just below the error.

import { ApiKeyError } from "./api.js";
import { isUnsaved } from "./chats.js";
import { byId, setText } from "./dom.js";
import { requestDraw } from "./frame.js";
import { state } from "./store.js";

const UNSAVED = "The browser will not store this chat, so a reload would lose it. If its storage is full, delete an old chat.";

// `request` is why the latest reply failed, and `server` is why the model's details are unknown.
export const errors = { request: null, server: null };

export function setError(source, error) {
  errors[source] = error;
  requestDraw();
}

export function drawErrors() {
  const error = errors.request ?? errors.server;
  const warning = isUnsaved(state.chat.id) ? UNSAVED : "";
  setText(byId("error"), error?.message ?? warning);
  byId("error").hidden = !error && !warning;
  placeKeyField(error instanceof ApiKeyError ? byId("key-by-error") : byId("key-in-settings"));
}

function placeKeyField(place) {
  const field = byId("key-field");
  if (field.parentElement === place) return;
  const hadFocus = field.contains(document.activeElement);
  place.append(field);
  if (!hadFocus) return;
  const next = place.id === "key-by-error" ? "key" : "prompt";
  byId(next).focus();
}
