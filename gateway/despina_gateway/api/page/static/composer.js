// The message box and what is attached to it.

import { canRead, fileLabel, kindsIn, readAttachment, thumbnail } from "./attachments.js";
import { element, focusDraft, hasTouchScreen, notify, ui } from "./dom.js";
import { keepDraft, NO_DRAFT, takeDraft } from "./drafts.js";
import { findModel } from "./models.js";

let draftName;
let draft = NO_DRAFT;
/** Settles once every file that was given has been read: to false, if one could not be. */
let attaching = null;

export const currentDraft = () => draft;
export const filesAreIn = () => attaching ?? true;

export function openDraft(name) {
  draftName = name;
  changeDraft(takeDraft(name));
}

export function changeDraft(parts) {
  draft = { ...draft, ...parts };
  keepDraft(draftName, parts);
  if (ui.draft.value !== draft.text) ui.draft.value = draft.text;
  if (parts.pictures || parts.files) ui.attached.replaceChildren(...previews("pictures", thumbnail), ...previews("files", fileLabel));
  ui.editing.hidden = !draft.edit;
}

/** What was in the box is put aside until the edit is sent or given up. */
export function startEdit(turnId, { text, pictures, files }) {
  changeDraft({ text, pictures, files, edit: { turnId, aside: draft.edit?.aside ?? draft } });
  focusDraft();
}

export function endDraft() {
  changeDraft({ ...NO_DRAFT, ...draft.edit?.aside });
  focusDraft();
}

/** Why the chosen model cannot take these attachments, if that is known. */
export function refusalOf(attached) {
  const model = findModel();
  const kind = kindsIn(attached).find((each) => !canRead(model, each));
  if (!kind) return null;
  if (model.transcribes) return `${model.id} only writes down recordings.`;
  if (kind === "recording") return `${model.id} cannot hear. Choose or serve a speech model, or Gemma 4.`;
  return `${model.id} reads only text. To ask about a ${kind}, choose or serve a vision model.`;
}

/** `list` is the name of a part of the draft. */
function previews(list, show) {
  return draft[list].map((each, index) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${each.name ?? "picture"}` }, "×");
    remove.onclick = () => {
      changeDraft({ [list]: draft[list].toSpliced(index, 1) });
      notify();
      focusDraft();
    };
    return element("span", {}, show(each), remove);
  });
}

async function attachFiles(files) {
  notify();
  focusDraft();
  const own = (attaching = addFiles(draftName, files, filesAreIn()));
  ui.attaching.hidden = false;
  await own;
  if (attaching !== own) return;
  attaching = null;
  ui.attaching.hidden = true;
}

/** They go to the draft that they were given to, even if another is open by then. */
async function addFiles(name, given, earlierAreIn) {
  let areIn = await earlierAreIn;
  for (const file of given) {
    try {
      const added = await readAttachment(file, findModel());
      const refusal = refusalOf(added);
      if (refusal) throw new Error(refusal);
      const { pictures, files } = name === draftName ? draft : takeDraft(name);
      const parts = { pictures: [...pictures, ...added.pictures], files: [...files, ...added.files] };
      if (name === draftName) changeDraft(parts);
      else keepDraft(name, parts);
    } catch (error) {
      notify(error.message);
      areIn = false;
    }
  }
  return areIn;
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

ui.attach.onclick = () => ui.files.click();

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
