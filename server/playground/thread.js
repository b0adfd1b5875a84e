// A thread is a conversation with its undo history. `versions` holds every list of turns that Undo and
// Redo can reach, and `position` is the index of the one on display. No version is ever dropped.
// Threads are immutable, so each function that changes one returns a new thread.

export function emptyThread() {
  return { versions: [[]], position: 0 };
}

export function turnsOf(thread) {
  return thread.versions[thread.position];
}

// Returns true if `turns` begins with all the turns of `start`.
export function startsWithTurns(turns, start) {
  return start.every((turn, index) => turns[index]?.id === turn.id);
}

// Returns a thread that shows `turns`. Appending turns loses nothing, so it makes no new version.
export function withTurns(thread, turns) {
  const { versions, position } = thread;
  const present = versions[position];
  if (startsWithTurns(turns, present)) return { versions: versions.with(position, turns), position };
  // The present version moves to just before the new one, so that the next Undo returns to it.
  const others = versions.toSpliced(position, 1);
  return { versions: [...others, present, turns], position: others.length + 1 };
}

export function canUndo(thread) {
  return thread.position > 0;
}

export function canRedo(thread) {
  return thread.position < thread.versions.length - 1;
}

export function undone(thread) {
  return { ...thread, position: Math.max(thread.position - 1, 0) };
}

export function redone(thread) {
  return { ...thread, position: Math.min(thread.position + 1, thread.versions.length - 1) };
}
