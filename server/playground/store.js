// The state of this tab: the chat that it has open, its settings, and what is typed but not sent.
// A reload restores it. A new tab starts as a copy of the tab in which something last changed.

import { MODES, isAboutChats, loadChat, newChat, saveChat, writeChat } from "./chats.js";
import { requestDraw } from "./frame.js";
import { importSingleChat } from "./migration.js";
import { PREFIX, sharedStorage, tabStorage } from "./storage.js";
import { continues, turnsOf } from "./thread.js";

const TAB_KEY = `${PREFIX} tab`;

export const state = restore();
saveForReload();

function restore() {
  const importedLatest = importSingleChat(sharedStorage);
  if (importedLatest) sharedStorage.write(TAB_KEY, importedLatest);
  const importedOwn = importSingleChat(tabStorage);
  const saved = tabStorage.read(TAB_KEY) ?? importedOwn ?? importedLatest ?? sharedStorage.read(TAB_KEY);
  return {
    chat: loadChat(saved?.chatId) ?? newChat(),
    fields: { mode: "chat", view: "text", ...saved?.fields },
    drafts: { chat: "", raw: "", ...saved?.drafts },
    edits: { ...saved?.edits }, // the text of each open editor, by its turn's id
    request: null, // the request in flight: { chat, mode, reply, controller, ... }
  };
}

export function currentThread() {
  return state.chat.threads[state.fields.mode];
}

export function currentTurns() {
  return turnsOf(currentThread());
}

export function setCurrentThread(thread) {
  state.chat.threads[state.fields.mode] = thread;
  chatChanged(state.chat);
}

export function chatChanged(chat) {
  chat.updated = Date.now();
  saveChat(chat);
  tabChanged();
}

export function tabChanged() {
  const saved = saveForReload();
  // The API key stays with this tab.
  sharedStorage.write(TAB_KEY, { ...saved, fields: { ...saved.fields, key: undefined } });
  requestDraw();
}

function saveForReload() {
  const { chat, fields, drafts, edits } = state;
  const saved = { chatId: chat.id, fields, drafts, edits };
  tabStorage.write(TAB_KEY, saved);
  return saved;
}

// Another tab may have the same chat open. If it only added turns, this tab shows them too. If it
// took any away, this tab keeps what it shows, as a chat of its own.
function followOtherTabs() {
  requestDraw();
  const ours = state.chat;
  const theirs = loadChat(ours.id);
  if (!theirs || theirs.revision === ours.revision || state.request?.chat === ours) return;

  const pairs = MODES.map((mode) => [turnsOf(theirs.threads[mode]), turnsOf(ours.threads[mode])]);
  if (pairs.every(([their, our]) => continues(their, our))) {
    const newest = pairs.map(([their, our]) => their.slice(our.length).at(-1));
    const isStreaming = newest.some((turn) => turn?.ending === "unfinished");
    if (!isStreaming) state.chat = theirs;
    return;
  }
  ours.id = ours.revision; // so that all tabs that show this revision share one copy
  if (!loadChat(ours.id)) writeChat(ours);
  saveForReload();
}

window.addEventListener("storage", (event) => {
  if (isAboutChats(event)) followOtherTabs();
});
window.addEventListener("pageshow", followOtherTabs); // a page in the back/forward cache gets no events
