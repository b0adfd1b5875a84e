// Undo, Redo and Clear. Each is always in its place, so that a second tap cannot hit another.

import { byId, onPress, setEnabled } from "./dom.js";
import { setError } from "./errors.js";
import { stop } from "./generation.js";
import { currentThread, currentTurns, setCurrentThread, state } from "./store.js";
import { canRedo, canUndo, redone, undone, withTurns } from "./thread.js";

export function startToolbar() {
  onPress(byId("undo"), () => setCurrentThread(undone(currentThread())));
  onPress(byId("redo"), () => setCurrentThread(redone(currentThread())));
  onPress(byId("clear"), () => {
    if (isStreamingHere()) stop();
    setError("request", null);
    setCurrentThread(withTurns(currentThread(), []));
  });
}

export function drawToolbar() {
  setEnabled(byId("undo"), canUndo(currentThread()) && !isStreamingHere());
  setEnabled(byId("redo"), canRedo(currentThread()) && !isStreamingHere());
  setEnabled(byId("clear"), currentTurns().length > 0);
}

function isStreamingHere() {
  return currentTurns().includes(state.request?.reply);
}
