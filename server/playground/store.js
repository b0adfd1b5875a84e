// This module holds the state of this tab: its open chat, its settings, and the text that is not yet sent.
// A reload restores it. A new tab starts as a copy of the tab in which something last changed.

import { MODES, isAboutChats, loadChat, newChat, saveChat, writeChat } from "./chats.js";
import { requestDraw } from "./frame.js";
import { importSingleChat } from "./migration.js";
import { PREFIX, sharedStorage, tabStorage } from "./storage.js";
import { startsWithTurns, turnsOf } from "./thread.js";

const TAB_KEY = `${PREFIX} tab`;

export const state = restoreState();
saveForReload();

function restoreState() {
  const importedFromShared = importSingleChat(sharedStorage);
  if (importedFromShared) sharedStorage.write(TAB_KEY, importedFromShared);
  const importedFromTab = importSingleChat(tabStorage);
  const saved = tabStorage.read(TAB_KEY) ?? importedFromTab ?? importedFromShared ?? sharedStorage.read(TAB_KEY);
  return {
    chat: loadChat(saved?.chatId) ?? newChat(),
    fields: { mode: "chat", view: "text", ...saved?.fields },
    drafts: { chat: "", raw: "", ...saved?.drafts },
    // This maps the id of each message that is being edited to the text in its editor.
    edits: { ...saved?.edits },
    // While a request is in flight, this is { chat, mode, reply, controller, ended }.
    request: null,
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
  saveChatAndDraw(state.chat);
}

export function saveChatAndDraw(chat) {
  chat.updated = Date.now();
  saveChat(chat);
  saveTabAndDraw();
}

export function saveTabAndDraw() {
  const saved = saveForReload();
  // New tabs start from this copy. It leaves out the API key, which must not outlive this tab.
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

  let onlyAddedTurns = true;
  let isStreamingThere = false;
  for (const mode of MODES) {
    const ourTurns = turnsOf(ours.threads[mode]);
    const theirTurns = turnsOf(theirs.threads[mode]);
    if (!startsWithTurns(theirTurns, ourTurns)) onlyAddedTurns = false;
    const addedTurns = theirTurns.slice(ourTurns.length);
    if (addedTurns.at(-1)?.ending === "unfinished") isStreamingThere = true;
  }
  if (onlyAddedTurns) {
    if (!isStreamingThere) state.chat = theirs;
    return;
  }
  // With the revision as the new id, all tabs that show this revision share one copy.
  ours.id = ours.revision;
  if (!loadChat(ours.id)) writeChat(ours);
  saveForReload();
}

window.addEventListener("storage", (event) => {
  if (isAboutChats(event)) followOtherTabs();
});
// A page gets no storage events while it is in the back/forward cache, so it catches up when it returns.
window.addEventListener("pageshow", followOtherTabs);
