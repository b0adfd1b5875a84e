// The saved chats, which all tabs share. Each has a key of its own in localStorage.
//
// A chat has a thread for each mode, and the settings (`fields`) of its latest request. Every save
// gives it a new `revision`, by which a tab sees that another tab has changed the chat.

import { PREFIX, newId, sharedStorage } from "./storage.js";
import { emptyThread, turnsOf } from "./thread.js";

export const MODES = ["chat", "raw"];
const CHAT_PREFIX = `${PREFIX} chat `;
const TITLE_LENGTH = 80;

const unsaved = new Map(); // the records that the browser refused, by id
let summaries = null; // the result of `listChats`, until a chat changes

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

// If another tab has changed the chat meanwhile, this one takes a new id, and both are kept.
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

// True if the browser refused the chat, which then lasts only as long as this page.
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

// Tokens' scores are most of a chat's size. When storage is full they are given up, first by the
// oldest chats. Text is never given up.
function writeMakingRoom(id, record) {
  if (sharedStorage.write(CHAT_PREFIX + id, record)) return true;
  summaries = null;
  for (const other of listChats().toReversed()) {
    if (other.id === id || isUnsaved(other.id)) continue;
    sharedStorage.write(CHAT_PREFIX + other.id, withoutScores(readRecord(other.id)));
    if (sharedStorage.write(CHAT_PREFIX + id, record)) return true;
  }
  return sharedStorage.write(CHAT_PREFIX + id, withoutScores(record));
}

function withoutScores(record) {
  const turns = {};
  for (const [id, turn] of Object.entries(record.turns)) turns[id] = { ...turn, tokens: undefined };
  return { ...record, turns };
}

// Versions share most of their turns, so a record holds each turn once and its versions hold ids.
function toRecord({ revision, updated, fields, threads }) {
  const record = { revision, updated, fields, turns: {}, threads: {} };
  for (const mode of MODES) {
    const { versions, position } = threads[mode];
    for (const turn of versions.flat()) record.turns[turn.id] = turn;
    record.threads[mode] = { position, versions: versions.map((turns) => turns.map((turn) => turn.id)) };
  }
  return record;
}

function fromRecord(id, { revision, updated, fields, turns, threads }) {
  const chat = { id, revision, updated, fields, threads: {} };
  for (const mode of MODES) {
    const { versions, position } = threads[mode];
    chat.threads[mode] = { position, versions: versions.map((ids) => ids.map((turnId) => turns[turnId])) };
  }
  return chat;
}

function titleOf(chat) {
  const [first] = MODES.flatMap((mode) => turnsOf(chat.threads[mode]));
  if (!first) return "Cleared chat";
  const text = first.given ?? first.content;
  return text.trim().slice(0, TITLE_LENGTH) || "Untitled";
}
