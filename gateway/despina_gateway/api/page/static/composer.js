// The message box and its pictures. Each chat has a draft of its own.

import { element, focusDraft, hasTouchScreen, notify, thumbnail, ui } from "./dom.js";
import { chosenModel } from "./models.js";
import { recall, remember } from "./storage.js";

// Every request carries all of a chat's pictures, so a camera's photograph is scaled down.
const MAX_PICTURE_BYTES = 2 ** 19;
const MAX_PICTURE_EDGE = 1536;

let draftName;
let draftPictures = [];

export const currentDraft = () => ({ text: ui.draft.value, pictures: draftPictures });

export function openDraft(name) {
  draftName = name;
  setDraft({ text: recall(`draft.${name}`, ""), pictures: recall(`pictures.${name}`, []) });
}

export function setDraft({ text, pictures }) {
  ui.draft.value = text;
  remember(`draft.${draftName}`, text);
  setPictures(pictures);
}

export function forgetDraft(name) {
  for (const kind of ["draft", "pictures"]) remember(`${kind}.${name}`, "");
}

/** Says so, if the chosen model is known to read only text. */
export function refusesPictures() {
  const model = chosenModel();
  if (model?.readsPictures !== false) return false;
  notify(`${model.id} reads only text. To ask about a picture, choose or serve a vision model.`);
  return true;
}

function setPictures(pictures) {
  draftPictures = pictures;
  remember(`pictures.${draftName}`, pictures);
  ui.attached.replaceChildren(...pictures.map(preview));
}

function preview(url, index) {
  const remove = element("button", { type: "button", ariaLabel: "Remove picture" }, "×");
  remove.onclick = () => {
    setPictures(draftPictures.toSpliced(index, 1));
    notify();
    focusDraft();
  };
  return element("span", {}, thumbnail(url), remove);
}

async function attachFiles(files) {
  notify();
  if (refusesPictures()) return;
  for (const file of files) {
    try {
      const url = await asDataUrl(file);
      setPictures([...draftPictures, url]);
    } catch {
      notify(`${file.name} is not a picture that this browser can read. Try a PNG or a JPEG.`);
    }
  }
  focusDraft();
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_PICTURE_EDGE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((edge) => Math.ceil(edge * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const exact = canvas.toDataURL("image/png");
  return exact.length <= MAX_PICTURE_BYTES ? exact : canvas.toDataURL("image/jpeg", 0.9);
}

ui.draft.oninput = () => remember(`draft.${draftName}`, ui.draft.value);

ui.draft.onkeydown = (event) => {
  // Safari ends an input method's word with an Enter that only its old key code tells apart.
  const isComposing = event.isComposing || event.keyCode === 229;
  // A touch keyboard has no Shift+Enter, so there Enter starts a new line.
  if (event.key !== "Enter" || event.shiftKey || isComposing || hasTouchScreen()) return;
  event.preventDefault();
  ui.composer.requestSubmit();
};

ui.attach.onclick = () => refusesPictures() || ui.files.click();

ui.files.onchange = () => {
  attachFiles([...ui.files.files]);
  ui.files.value = "";
};

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachFiles([...files]);
});

document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});

document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachFiles([...event.dataTransfer.files]);
});
