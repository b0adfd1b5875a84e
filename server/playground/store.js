// What survives a reload. Each tab keeps its own chat, and a new tab starts from the latest one.

const NAME = `tokenwell ${location.pathname}`;

function read() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME));
  } catch {
    return null; // storage is turned off, or holds something else
  }
}

export const state = { turns: { chat: [], raw: [] }, drafts: { chat: "", raw: "" }, fields: {}, ...read() };

// Whether it could be saved. The key stays with this tab.
export function save() {
  for (const left of [[], ["tokens", "undo"]]) {
    const text = (more) => JSON.stringify(state, (name, value) => ([...left, ...more].includes(name) ? undefined : value));
    try {
      sessionStorage.setItem(NAME, text([]));
      localStorage.setItem(NAME, text(["key"]));
      return true;
    } catch {
      continue; // too large
    }
  }
  return false;
}
