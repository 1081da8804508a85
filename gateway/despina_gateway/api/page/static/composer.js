// The message box and its pictures.

import { element, focusDraft, hasTouchScreen, notify, thumbnail, ui } from "./dom.js";
import { keepDraft, NO_DRAFT, takeDraft } from "./drafts.js";
import { findModel } from "./models.js";

// Every request carries all of a chat's pictures, so a camera's photograph is scaled down.
const MAX_PICTURE_BYTES = 2 ** 19;
const MAX_PICTURE_EDGE = 1536;

let draftName;
let draft = NO_DRAFT;
/** Settles once every picture that was given has been read: to false, if one could not be. */
let attaching = null;

export const currentDraft = () => draft;
export const picturesAreIn = () => attaching ?? true;

export function openDraft(name) {
  draftName = name;
  changeDraft(takeDraft(name));
}

export function changeDraft(parts) {
  draft = { ...draft, ...parts };
  keepDraft(draftName, parts);
  if (ui.draft.value !== draft.text) ui.draft.value = draft.text;
  if (parts.pictures) ui.attached.replaceChildren(...draft.pictures.map(preview));
  ui.editing.hidden = !draft.edit;
}

/** What was in the box is put aside until the edit is sent or given up. */
export function startEdit(turnId, { text, pictures }) {
  changeDraft({ text, pictures, edit: { turnId, aside: draft.edit?.aside ?? draft } });
  focusDraft();
}

export function endDraft() {
  changeDraft(draft.edit?.aside ?? NO_DRAFT);
  focusDraft();
}

/** Says so, if the chosen model is known to read only text. */
export function refusesPictures() {
  const model = findModel();
  if (model?.readsPictures !== false) return false;
  notify(`${model.id} reads only text. To ask about a picture, choose or serve a vision model.`);
  return true;
}

function preview(url, index) {
  const remove = element("button", { type: "button", ariaLabel: "Remove picture" }, "×");
  remove.onclick = () => {
    changeDraft({ pictures: draft.pictures.toSpliced(index, 1) });
    notify();
    focusDraft();
  };
  return element("span", {}, thumbnail(url), remove);
}

async function attachFiles(files) {
  notify();
  if (refusesPictures()) return;
  focusDraft();
  const own = (attaching = addPictures(draftName, files, picturesAreIn()));
  ui.attaching.hidden = false;
  await own;
  if (attaching !== own) return;
  attaching = null;
  ui.attaching.hidden = true;
}

/** They go to the draft that they were given to, even if another is open by then. */
async function addPictures(name, files, earlierAreIn) {
  let areIn = await earlierAreIn;
  for (const file of files) {
    try {
      const url = await asDataUrl(file);
      if (name === draftName) changeDraft({ pictures: [...draft.pictures, url] });
      else keepDraft(name, { pictures: [...takeDraft(name).pictures, url] });
    } catch {
      notify(`${file.name} is not a picture that this browser can read. Try a PNG or a JPEG.`);
      areIn = false;
    }
  }
  return areIn;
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

ui.draft.oninput = () => draftName && changeDraft({ text: ui.draft.value });
ui.cancelEdit.onclick = endDraft;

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
