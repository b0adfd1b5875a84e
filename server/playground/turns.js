// This module draws the conversation, with one row for each turn and its buttons.
// Rows are updated in place, so that clicks, the selection and the focus survive a redraw.

import { addImage } from "./attachments.js";
import { copyToClipboard } from "./clipboard.js";
import { addButton, addElement, byId, setEnabled, setText } from "./dom.js";
import { requestDraw } from "./frame.js";
import { requestChatReply, requestRawCompletion, userTurn } from "./generation.js";
import { awaitsRendering } from "./markdown.js";
import { ReplyView } from "./reply.js";
import { currentThread, currentTurns, setCurrentThread, state, saveTabAndDraw } from "./store.js";
import { withTurns } from "./thread.js";

// The conversation scrolls along with a growing reply only while the view is this close to its end.
const FOLLOW_MARGIN_PX = 60;
const WAITING = "Waiting for the first token…";
const ENDING_NOTES = {
  length: "This reply was cut at its limit. Raise New tokens, or shorten the chat, then regenerate.",
  stopped: "Stopped.",
  unfinished: "This reply was interrupted. Regenerate to try again.",
};

const log = byId("log");
const rows = [];
let mustScroll = true;

export function scrollToEnd() {
  mustScroll = true;
  requestDraw();
}

export function drawTurns() {
  const scrollsToEnd = mustScroll || (isNearEnd() && !hasSelection());
  const hadFocus = log.contains(document.activeElement);
  const turns = currentTurns();
  for (const [index, turn] of turns.entries()) {
    const Row = turn.role === "user" ? MessageRow : ReplyRow;
    if (!(rows[index] instanceof Row)) {
      removeRowsFrom(index);
      rows.push(new Row(index));
    }
    rows[index].draw(turn);
  }
  removeRowsFrom(turns.length);
  const isRendering = state.fields.view !== "tokens" && turns.some(awaitsRendering);
  log.setAttribute("aria-busy", String(isRendering || turns.includes(state.request?.reply)));
  byId("legend").hidden = state.fields.view !== "tokens";
  if (hadFocus && !log.contains(document.activeElement)) log.focus();
  if (scrollsToEnd) log.scrollTop = log.scrollHeight;
  mustScroll = false;
}

function removeRowsFrom(index) {
  for (const row of rows.splice(index)) row.element.remove();
}

function isNearEnd() {
  return log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
}

function hasSelection() {
  const selection = getSelection();
  return !selection.isCollapsed && log.contains(selection.anchorNode);
}

// A MessageRow shows a user's message, or the editor for that message.
class MessageRow {
  constructor(index) {
    this.index = index;
    this.element = addElement(log, "div", "row mine");
    this.images = addElement(this.element, "div", "images");
    this.text = addElement(this.element, "div", "turn user");
    this.editor = addElement(this.element, "textarea", "editor");
    this.editor.setAttribute("aria-label", "Edited message");
    this.editor.addEventListener("input", () => this.setEdit(this.editor.value));
    this.editor.addEventListener("keydown", (event) => this.onEditorKey(event));
    const actions = addElement(this.element, "div", "actions");
    this.editButton = addButton(actions, "Edit", () => this.openEditor());
    this.deleteButton = addButton(actions, "Delete", () => this.deleteExchange());
    this.cancelButton = addButton(actions, "Cancel", () => this.closeEditor());
    this.resendButton = addButton(actions, "Save and resend", () => this.resend());
  }

  draw(turn) {
    if (turn.id !== this.turn?.id) {
      this.images.replaceChildren();
      this.images.hidden = !turn.images;
      for (const url of turn.images ?? []) addImage(this.images, url);
    }
    this.turn = turn;
    const edit = state.edits[turn.id];
    const isEditing = edit !== undefined;
    for (const element of [this.text, this.editButton, this.deleteButton]) element.hidden = isEditing;
    for (const element of [this.editor, this.cancelButton, this.resendButton]) element.hidden = !isEditing;
    if (turn.content === "") this.text.hidden = true;
    setText(this.text, turn.content);
    if (isEditing && this.editor.value !== edit) this.editor.value = edit;
    setEnabled(this.deleteButton, !state.request);
    setEnabled(this.resendButton, !state.request && Boolean(edit?.trim()));
  }

  // Sets the editor's text, or closes the editor if `text` is undefined. The row is drawn at once instead
  // of in the next frame, because the caller cannot focus an element that is still hidden.
  setEdit(text) {
    if (text === undefined) delete state.edits[this.turn.id];
    else state.edits[this.turn.id] = text;
    saveTabAndDraw();
    this.draw(this.turn);
  }

  openEditor() {
    this.setEdit(this.turn.content);
    this.editor.focus();
  }

  closeEditor() {
    this.setEdit(undefined);
    this.editButton.focus();
  }

  onEditorKey(event) {
    if (event.isComposing) return;
    if (event.key === "Escape") {
      event.stopPropagation(); // Escape would otherwise also stop a reply.
      this.closeEditor();
    } else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      this.resend();
    }
  }

  // Sends the edited message. If no reply comes, the old turn returns with its editor still open.
  async resend() {
    const { id, images } = this.turn;
    const text = state.edits[id];
    if (state.request || !text?.trim()) return;
    const answering = requestChatReply([...currentTurns().slice(0, this.index), userTurn(text, images)]);
    if (state.request) {
      drawTurns();
      this.editButton.focus();
      scrollToEnd();
    }
    if (!(await answering)) return;
    delete state.edits[id];
    saveTabAndDraw();
  }

  // Deletes this message and the reply to it.
  deleteExchange() {
    // This row is about to show the next message, which a second Enter would delete as well.
    log.focus();
    setCurrentThread(withTurns(currentThread(), currentTurns().toSpliced(this.index, 2)));
  }
}

// A ReplyRow shows a reply to a message, or a raw prompt with its completion.
class ReplyRow {
  constructor(index) {
    this.index = index;
    this.element = addElement(log, "div", "row");
    this.note = addElement(this.element, "p", "note");
    const actions = addElement(this.element, "div", "actions");
    addButton(actions, "Copy", (button) => copyToClipboard(this.turn.content, button));
    this.regenerateButton = addButton(actions, "Regenerate", () => this.regenerate());
  }

  draw(turn) {
    if (turn.id !== this.turn?.id) {
      this.view?.element.remove();
      this.view = new ReplyView(turn);
      this.element.prepend(this.view.element);
    }
    this.turn = turn;
    this.view.draw(turn, state.fields.view === "tokens");

    const isStreaming = state.request?.reply === turn;
    const isWaiting = isStreaming && turn.tokens.length === 0;
    let note = "";
    if (isWaiting) note = WAITING;
    else if (!isStreaming) note = ENDING_NOTES[turn.ending] ?? "";
    setText(this.note, note);
    this.note.hidden = note === "";
    this.note.classList.toggle("waiting", isWaiting);
    setEnabled(this.regenerateButton, !state.request);
  }

  regenerate() {
    if (this.turn.role === "raw") {
      requestRawCompletion(this.turn.given, this.index);
    } else {
      requestChatReply(currentTurns().slice(0, this.index));
      scrollToEnd();
    }
  }
}
