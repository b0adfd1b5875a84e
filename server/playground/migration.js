// This module imports a chat from the legacy storage format, which held one chat instead of a list.
//
// That format stored { turns: { chat, raw }, drafts, fields, undo } under PREFIX: in sessionStorage
// for the tab itself, and in localStorage for the next new tab. The two may hold different chats.

import { MODES, isUnsaved, loadChat, newChat, writeChat } from "./chats.js";
import { PREFIX } from "./storage.js";
import { withTurns } from "./thread.js";

// Moves the chat in this storage to the list, and returns the state of a tab that has it open.
// Returns null if there is no such chat.
export function importSingleChat(storage) {
  const old = storage.read(PREFIX);
  if (!old?.turns) return null;
  const { key, view, ...fields } = old.fields ?? {};
  const chatId = fingerprint(old);
  const chat = { ...newChat(chatId), revision: `${chatId}-imported`, fields };
  const edits = {};

  function importTurns(turns, label) {
    return turns.map(({ edited, ...turn }, index) => {
      const id = `${chatId}-${label}-${index}`;
      if (edited !== undefined) edits[id] = edited;
      return { ...turn, id };
    });
  }

  for (const mode of MODES) {
    const present = importTurns(old.turns[mode], mode);
    if (old.undo?.mode === mode) {
      chat.threads[mode] = { versions: [importTurns(old.undo.turns, "undo"), present], position: 1 };
    } else {
      chat.threads[mode] = withTurns(chat.threads[mode], present);
    }
  }

  // The old entry goes first, because there may be no room for two copies.
  storage.remove(PREFIX);
  if (!loadChat(chatId)) writeChat(chat);
  if (isUnsaved(chatId)) storage.write(PREFIX, old);
  return { chatId, fields: old.fields, drafts: old.drafts, edits };
}

// Returns a hash of the chat's text. With that as its id, a chat that several tabs hold is imported once.
function fingerprint({ turns, undo }) {
  const lists = [turns.chat, turns.raw, undo?.turns ?? []];
  const text = JSON.stringify(lists, ["role", "given", "content", "reasoning"]);
  let hash = 0;
  for (const character of text) hash = (Math.imul(hash, 31) + character.codePointAt(0)) >>> 0;
  return `${text.length.toString(36)}-${hash.toString(36)}`;
}
