// This module draws the list of chats, which is a sidebar in a wide window and a popover in a narrow one.

import { deleteChat, listChats, loadChat, newChat, saveChat } from "./chats.js";
import { addButton, addElement, byId, onPress, setText } from "./dom.js";
import { setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { stopGeneration } from "./generation.js";
import { showChosenModel } from "./model.js";
import { setFields } from "./settings.js";
import { state } from "./store.js";
import { scrollToEnd } from "./turns.js";

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

// This maps each chat's id to its item in the list.
const items = new Map();
// This maps the id of each deleted chat to { summary, chat }, so that it can be restored until the page closes.
const deleted = new Map();
// This is the JSON of what the list last showed, so that an unchanged list is not drawn again.
let drawnJson = "";

export function initSidebar() {
  onPress(byId("new-chat"), () => {
    showChat(newChat());
    closePopover();
    byId("prompt").focus();
  });
  byId("chats").addEventListener("toggle", (event) => {
    if (event.newState === "open") byId("new-chat").focus();
  });
  // Escape closes the popover, and should not also stop a reply.
  byId("chats").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && byId("chats").matches(":popover-open")) event.stopPropagation();
  });
}

export function drawSidebar() {
  const summaries = [...listChats()];
  for (const { id } of summaries) deleted.delete(id); // Another tab may have saved a deleted chat again.
  for (const { summary } of deleted.values()) summaries.push(summary);
  summaries.sort((first, second) => second.updated - first.updated);

  const wantedJson = JSON.stringify([summaries, [...deleted.keys()], state.chat.id]);
  if (wantedJson === drawnJson) return;
  drawnJson = wantedJson;

  for (const [id, item] of items) {
    if (summaries.some((summary) => summary.id === id)) continue;
    item.element.remove();
    items.delete(id);
  }
  const list = byId("chat-list");
  const focused = document.activeElement;
  for (const [index, summary] of summaries.entries()) {
    if (!items.has(summary.id)) items.set(summary.id, new ChatItem(list, summary.id));
    const item = items.get(summary.id);
    if (list.children[index] !== item.element) list.insertBefore(item.element, list.children[index]);
    item.draw(summary);
  }
  if (list.contains(focused)) focused.focus(); // An element loses the focus when it is moved.
}

class ChatItem {
  constructor(list, id) {
    this.element = addElement(list, "li");
    this.openButton = addButton(this.element, "", () => openChat(id));
    this.openButton.className = "open";
    this.title = addElement(this.openButton, "span", "title");
    this.date = addElement(this.openButton, "span", "date");
    this.removeButton = addButton(this.element, "", () => (deleted.has(id) ? restoreChat(id) : removeChat(id)));
    this.removeButton.className = "remove";
  }

  draw({ id, title, updated }) {
    const isDeleted = deleted.has(id);
    this.element.classList.toggle("deleted", isDeleted);
    this.element.setAttribute("aria-current", String(id === state.chat.id));
    this.openButton.disabled = isDeleted;
    setText(this.title, title);
    setText(this.date, isDeleted ? "Deleted" : DATE_FORMAT.format(updated));
    setText(this.removeButton, isDeleted ? "Restore" : "×");
    this.removeButton.title = isDeleted ? "Restore chat" : "Delete chat";
    this.removeButton.setAttribute("aria-label", `${this.removeButton.title}: ${title}`);
  }
}

// A chat whose reply is streaming is newer in memory than in storage.
function findChat(id) {
  return state.request?.chat.id === id ? state.request.chat : loadChat(id);
}

function openChat(id) {
  const chat = findChat(id);
  if (chat && id !== state.chat.id) showChat(chat);
  closePopover();
}

function showChat(chat) {
  state.chat = chat;
  setFields(chat.fields);
  showChosenModel();
  setError("request", null);
  scrollToEnd();
}

async function removeChat(id) {
  if (state.request?.chat.id === id) await stopGeneration();
  const chat = loadChat(id);
  if (chat) deleted.set(id, { chat, summary: listChats().find((summary) => summary.id === id) });
  deleteChat(id);
  if (id === state.chat.id) showChat(newChat());
  requestDraw();
}

function restoreChat(id) {
  const { chat } = deleted.get(id);
  deleted.delete(id);
  saveChat(chat);
  requestDraw();
}

function closePopover() {
  byId("chats").togglePopover(false);
}
