// What has been typed but not sent, for each chat. A tab's drafts are its own, in sessionStorage.
// When it closes, it leaves them in localStorage, for the next tab that opens their chat.
// Neither place has room for files other than pictures, so those last only until a reload.

import { recall, remember } from "./storage.js";

/** While a question is being edited, `edit` is `{ turnId, aside }`, and `aside` is the draft before. */
export const NO_DRAFT = { text: "", pictures: [], files: [], edit: null };

/** The parts are stored apart, so that a keystroke does not write the pictures again. */
const PART_KEYS = { text: "draft", pictures: "pictures", edit: "edit" };
const [OWN, LEFT] = ["sessionStorage", "localStorage"];

/** By name, those that this tab has had since it was loaded. */
const drafts = new Map();

const ownDraftNames = () => recall("drafts", [], OWN);
const isSameDraft = (one, other) => JSON.stringify(one) === JSON.stringify(other);

function readDraft(name, place) {
  const read = ([part, key]) => [part, recall(`${key}.${name}`, NO_DRAFT[part], place)];
  return { ...NO_DRAFT, ...Object.fromEntries(Object.entries(PART_KEYS).map(read)) };
}

function writeDraft(name, parts, place) {
  for (const [part, key] of Object.entries(PART_KEYS)) if (part in parts) remember(`${key}.${name}`, parts[part], place);
}

export function keepDraft(name, parts) {
  drafts.set(name, { ...(drafts.get(name) ?? readDraft(name, OWN)), ...parts });
  writeDraft(name, parts, OWN);
  remember("drafts", [...new Set(ownDraftNames()).add(name)], OWN);
}

/** This tab's draft, or else one that was left, which becomes this tab's. */
export function takeDraft(name) {
  const own = drafts.get(name) ?? readDraft(name, OWN);
  if (!isSameDraft(own, NO_DRAFT)) return own;
  const left = readDraft(name, LEFT);
  keepDraft(name, left);
  writeDraft(name, NO_DRAFT, LEFT);
  return left;
}

window.addEventListener("pagehide", () => {
  for (const name of ownDraftNames()) {
    if (isSameDraft(readDraft(name, LEFT), NO_DRAFT)) writeDraft(name, readDraft(name, OWN), LEFT);
  }
});

// It was only a reload.
window.addEventListener("pageshow", () => {
  for (const name of ownDraftNames()) {
    if (isSameDraft(readDraft(name, LEFT), readDraft(name, OWN))) writeDraft(name, NO_DRAFT, LEFT);
  }
});
