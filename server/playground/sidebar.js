// The list of chats: a sidebar in a wide window, and a popover in a narrow one.

import { deleteChat, listChats, loadChat, newChat, saveChat } from "./chats.js";
import { add, addButton, byId, onPress, setText } from "./dom.js";
import { setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { stop } from "./generation.js";
import { dropUnknownAdapter } from "./model.js";
import { setFields } from "./settings.js";
import { state } from "./store.js";
import { scrollToEnd } from "./turns.js";

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const items = new Map(); // the list's items, by the chat's id
const deleted = new Map(); // { summary, chat } by id, for Restore until the page is closed
let drawn = "";

export function startSidebar() {
  onPress(byId("new-chat"), () => {
    show(newChat());
    closePopover();
    byId("prompt").focus();
  });
  // Escape closes the popover, and should not also stop a reply.
  byId("chats").addEventListener("toggle", (event) => {
    if (event.newState === "open") byId("new-chat").focus();
  });
  byId("chats").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && byId("chats").matches(":popover-open")) event.stopPropagation();
  });
}

export function drawSidebar() {
  const summaries = [...listChats()];
  for (const { id } of summaries) deleted.delete(id); // another tab has saved it again
  for (const { summary } of deleted.values()) summaries.push(summary);
  summaries.sort((first, second) => second.updated - first.updated);

  const wanted = JSON.stringify([summaries, [...deleted.keys()], state.chat.id]);
  if (wanted === drawn) return;
  drawn = wanted;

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
  if (list.contains(focused)) focused.focus(); // an element loses the focus when it is moved
}

class ChatItem {
  constructor(list, id) {
    this.element = add(list, "li");
    this.opener = addButton(this.element, "", () => open(id));
    this.opener.className = "open";
    this.title = add(this.opener, "span", "title");
    this.date = add(this.opener, "span", "date");
    this.remover = addButton(this.element, "", () => (deleted.has(id) ? restore(id) : remove(id)));
    this.remover.className = "remove";
  }

  draw({ id, title, updated }) {
    const isDeleted = deleted.has(id);
    this.element.classList.toggle("deleted", isDeleted);
    this.element.setAttribute("aria-current", String(id === state.chat.id));
    this.opener.disabled = isDeleted;
    setText(this.title, title);
    setText(this.date, isDeleted ? "Deleted" : DATE_FORMAT.format(updated));
    setText(this.remover, isDeleted ? "Restore" : "×");
    this.remover.title = isDeleted ? "Restore chat" : "Delete chat";
    this.remover.setAttribute("aria-label", `${this.remover.title}: ${title}`);
  }
}

// A chat whose reply is streaming is newer in memory than in storage.
function findChat(id) {
  return state.request?.chat.id === id ? state.request.chat : loadChat(id);
}

function open(id) {
  const chat = findChat(id);
  if (chat && id !== state.chat.id) show(chat);
  closePopover();
}

function show(chat) {
  state.chat = chat;
  setFields(chat.fields);
  dropUnknownAdapter();
  setError("request", null);
  scrollToEnd();
}

async function remove(id) {
  if (state.request?.chat.id === id) await stop();
  const chat = loadChat(id);
  if (chat) deleted.set(id, { chat, summary: listChats().find((summary) => summary.id === id) });
  deleteChat(id);
  if (id === state.chat.id) show(newChat());
  requestDraw();
}

function restore(id) {
  const { chat } = deleted.get(id);
  deleted.delete(id);
  saveChat(chat);
  requestDraw();
}

function closePopover() {
  byId("chats").togglePopover(false);
}
