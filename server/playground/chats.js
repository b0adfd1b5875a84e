// This module saves and loads chats. All tabs share them, and each has its own key in localStorage.
//
// A chat has these properties. Their names are part of the stored format, so they must not change.
//   threads   There is one thread (see thread.js) for the "chat" mode, and one for the "raw" mode.
//   fields    These are the settings of the chat's latest request, by the name of their control.
//   revision  Every save sets a new one, so a tab can tell that another tab has changed the chat.
//   updated   This is the time of the last change.
//
// Every turn of a thread has an `id`, a `role` and its `content`. The role is "user", "assistant" or
// "raw". A raw turn holds both a raw prompt and its completion. A user's turn may have `images`,
// which is an array of data URLs. A reply also has these properties:
//   given      This is the prompt of a raw turn.
//   reasoning  This is the model's reasoning text.
//   tokens     Each token is an array of [id, text, logprob]. They are dropped if storage is full.
//   ending     This is the server's finish_reason, "stopped" if the user stopped it, or "unfinished".

import { PREFIX, newId, sharedStorage } from "./storage.js";
import { emptyThread, turnsOf } from "./thread.js";

export const MODES = ["chat", "raw"];
const CHAT_PREFIX = `${PREFIX} chat `;
const TITLE_LENGTH = 80;

// This holds the records that the browser refused to store, by the id of their chat.
const unsaved = new Map();
// This caches the result of `listChats` until a chat changes.
let summaries = null;

window.addEventListener("storage", (event) => {
  if (isAboutChats(event)) summaries = null;
});

export function isAboutChats(storageEvent) {
  return storageEvent.key === null || storageEvent.key.startsWith(CHAT_PREFIX);
}

export function newChat(id = newId()) {
  const threads = { chat: emptyThread(), raw: emptyThread() };
  return { id, revision: null, updated: Date.now(), fields: {}, threads };
}

export function loadChat(id) {
  const record = readRecord(id);
  return record ? fromRecord(id, record) : null;
}

// Returns { id, title, updated } for each chat, the newest first.
export function listChats() {
  if (summaries) return summaries;
  const ids = new Set([...storedIds(), ...unsaved.keys()]);
  const chats = [...ids].map(loadChat).filter(Boolean);
  summaries = chats.map((chat) => ({ id: chat.id, title: titleOf(chat), updated: chat.updated }));
  return summaries.sort((first, second) => second.updated - first.updated);
}

// Saves the chat with a new revision. If another tab has changed the stored chat in the meantime,
// this copy gets a new id, so that both versions are kept.
export function saveChat(chat) {
  const stored = readRecord(chat.id);
  if (stored && stored.revision !== chat.revision) chat.id = newId();
  chat.revision = newId();
  writeChat(chat);
}

// Stores the chat as it is, under its own id and revision.
export function writeChat(chat) {
  unsaved.delete(chat.id);
  const record = toRecord(chat);
  if (Object.keys(record.turns).length === 0) sharedStorage.remove(CHAT_PREFIX + chat.id);
  else if (!writeMakingRoom(chat.id, record)) unsaved.set(chat.id, record);
  summaries = null;
}

export function deleteChat(id) {
  unsaved.delete(id);
  sharedStorage.remove(CHAT_PREFIX + id);
  summaries = null;
}

// Returns true if the browser refused to store the chat, which then lasts only as long as this page.
export function isUnsaved(id) {
  return unsaved.has(id);
}

function storedIds() {
  const keys = sharedStorage.keys().filter((key) => key.startsWith(CHAT_PREFIX));
  return keys.map((key) => key.slice(CHAT_PREFIX.length));
}

function readRecord(id) {
  const record = unsaved.get(id) ?? sharedStorage.read(CHAT_PREFIX + id);
  return record?.threads ? record : null;
}

// Stores a record, and returns true if that worked. The tokens and their log-probabilities are most of
// a chat's size, so if storage is full they are dropped, from the oldest chats first. Text is never dropped.
function writeMakingRoom(id, record) {
  if (sharedStorage.write(CHAT_PREFIX + id, record)) return true;
  summaries = null;
  for (const other of listChats().toReversed()) {
    if (other.id === id || isUnsaved(other.id)) continue;
    sharedStorage.write(CHAT_PREFIX + other.id, withoutTokens(readRecord(other.id)));
    if (sharedStorage.write(CHAT_PREFIX + id, record)) return true;
  }
  return sharedStorage.write(CHAT_PREFIX + id, withoutTokens(record));
}

function withoutTokens(record) {
  const turns = {};
  for (const [id, turn] of Object.entries(record.turns)) turns[id] = { ...turn, tokens: undefined };
  return { ...record, turns };
}

// Returns the stored form of a chat. The versions of a thread share most of their turns, so a record
// holds each turn once, and its versions hold only the turns' ids.
function toRecord({ revision, updated, fields, threads }) {
  const record = { revision, updated, fields, turns: {}, threads: {} };
  for (const mode of MODES) {
    const { versions, position } = threads[mode];
    for (const turn of versions.flat()) record.turns[turn.id] = turn;
    record.threads[mode] = { position, versions: versions.map(turnIds) };
  }
  return record;
}

function turnIds(turns) {
  return turns.map((turn) => turn.id);
}

function fromRecord(id, { revision, updated, fields, turns, threads }) {
  const chat = { id, revision, updated, fields, threads: {} };
  const turnsWithIds = (ids) => ids.map((turnId) => turns[turnId]);
  for (const mode of MODES) {
    const { versions, position } = threads[mode];
    chat.threads[mode] = { position, versions: versions.map(turnsWithIds) };
  }
  return chat;
}

function titleOf(chat) {
  const [first] = MODES.flatMap((mode) => turnsOf(chat.threads[mode]));
  if (!first) return "Cleared chat";
  const text = first.given ?? first.content;
  return text.trim().slice(0, TITLE_LENGTH) || "Untitled";
}
