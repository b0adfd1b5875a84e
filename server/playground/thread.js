// A thread is a list of turns, together with the other versions that Undo and Redo reach.
// No version is ever dropped. Each function here returns a new thread, and changes none.

export function emptyThread() {
  return { versions: [[]], position: 0 };
}

export function turnsOf(thread) {
  return thread.versions[thread.position];
}

// True if `turns` has all of `start` at its beginning, so that it loses nothing of it.
export function continues(turns, start) {
  return start.every((turn, index) => turns[index]?.id === turn.id);
}

export function withTurns(thread, turns) {
  const { versions, position } = thread;
  const present = versions[position];
  if (continues(turns, present)) return { versions: versions.with(position, turns), position };
  // The present version goes last but one, so that the next Undo returns to it.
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
