// The toolbar has Undo, Redo and Clear. They are disabled rather than hidden, so that they never move
// and a second tap cannot hit a different button.

import { byId, onPress, setEnabled } from "./dom.js";
import { setError } from "./errors.js";
import { stopGeneration } from "./generation.js";
import { currentThread, currentTurns, setCurrentThread, state } from "./store.js";
import { canRedo, canUndo, redone, undone, withTurns } from "./thread.js";

export function initToolbar() {
  onPress(byId("undo"), () => setCurrentThread(undone(currentThread())));
  onPress(byId("redo"), () => setCurrentThread(redone(currentThread())));
  onPress(byId("clear"), () => {
    if (isStreamingHere()) stopGeneration();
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
