// This module holds the images that will go with the next message. They are picked, pasted or dropped.

import { addButton, addElement, byId, onPress } from "./dom.js";
import { setError } from "./errors.js";
import { requestDraw } from "./frame.js";
import { takesImages } from "./model.js";
import { PREFIX, tabStorage } from "./storage.js";
import { state } from "./store.js";

// Images have a key of their own, because the rest of a tab's state is saved at every keystroke.
const KEY = `${PREFIX} attachments`;
// A chat keeps its images in the browser's storage, which holds only a few megabytes.
const MAX_SIDE_PX = 1536;
const JPEG_QUALITY = 0.9;

let images = tabStorage.read(KEY) ?? [];
let drawnImages = null;

// Returns the data URLs of the attached images.
export function attachments() {
  return images;
}

export function setAttachments(urls) {
  images = urls;
  if (!tabStorage.write(KEY, urls)) tabStorage.remove(KEY);
  requestDraw();
}

export function initAttachments() {
  const picker = byId("image-files");
  onPress(byId("attach"), () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = "";
  });
  const compose = byId("compose");
  compose.addEventListener("paste", (event) => {
    // Office programs put a picture of the copied text beside the text itself.
    if (!event.clipboardData.getData("text/plain")) takeFiles(event, event.clipboardData);
  });
  compose.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  compose.addEventListener("dragover", (event) => {
    if (canAttach() && event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}

export function drawAttachments() {
  byId("attach").hidden = !canAttach();
  const list = byId("attachments");
  list.hidden = images.length === 0 || state.fields.mode !== "chat";
  if (drawnImages === images) return;
  drawnImages = images;
  list.replaceChildren();
  for (const [index, url] of images.entries()) {
    const item = addElement(list, "div", "attachment");
    addImage(item, url);
    addButton(item, "Remove", () => setAttachments(images.toSpliced(index, 1)));
  }
}

export function addImage(parent, url) {
  Object.assign(addElement(parent, "img"), { src: url, alt: "Attached image" });
}

function canAttach() {
  return state.fields.mode === "chat" && takesImages();
}

function takeFiles(event, transfer) {
  if (!canAttach() || transfer.files.length === 0) return;
  event.preventDefault();
  attach([...transfer.files]);
}

async function attach(files) {
  setError("request", null);
  for (const file of files) {
    try {
      const url = await toDataUrl(file);
      setAttachments([...images, url]);
    } catch {
      setError("request", new Error(`${file.name} is not an image that this browser can read.`));
    }
  }
}

// Returns the image as a JPEG that is no larger than the limit, and white where it was clear.
async function toDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE_PX / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
