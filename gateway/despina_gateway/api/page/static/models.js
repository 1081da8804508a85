// The model menu and the key's form, which follow the server as it goes and comes back.

import { focusDraft, isSameList, setText, ui } from "./dom.js";
import { fetchModels, useKey } from "./server.js";

const RETRY_MS = 2000;

let models = [];
let wantedModel = "";
let numRefreshes = 0;
let retryTimer;

/** Undefined unless the server has named it. */
export const findModel = (id = ui.model.value) => models.find((model) => model.id === id);

/** Without its publisher, which is all that a phone would have room for, unless two differ only in that. */
function menuEntry(id, ids) {
  const shortened = (each) => each.split("/").at(-1);
  const isClear = ids.every((other) => other === id || shortened(other) !== shortened(id));
  return Object.assign(new Option(isClear ? shortened(id) || "No model" : id, id), { title: id });
}

/** Selects this model whenever the server has it. */
export function wantModel(id) {
  wantedModel = id;
  if (!models.length) {
    ui.model.replaceChildren(menuEntry(id, []));
    return;
  }
  const ids = models.map((model) => model.id);
  // Replacing the options would close the menu, if it is open.
  if (!isSameList(ids, [...ui.model.options].map((option) => option.value))) {
    ui.model.replaceChildren(...ids.map((each) => menuEntry(each, ids)));
  }
  ui.model.value = ids.includes(id) ? id : ids[0];
  ui.draft.placeholder = findModel().transcribes ? "Attach a recording to write down" : "Write a message";
  const isGone = id && ui.model.value !== id;
  setText(ui.trouble, isGone ? `The server no longer has ${id}, so ${ui.model.value} will answer.` : "");
}

/** It never moves the focus into the key's field, where a message would then be typed. */
export async function refreshModels() {
  const number = ++numRefreshes;
  clearTimeout(retryTimer);
  const { found, error } = await fetchModels().then(
    (found) => ({ found }),
    (error) => ({ error }),
  );
  if (number !== numRefreshes) return;
  if (found) {
    if (ui.keyForm.contains(document.activeElement)) focusDraft();
    ui.keyForm.hidden = true;
    models = found;
    wantModel(wantedModel);
  }
  if (error?.needsKey) {
    ui.keyForm.hidden = false;
    setText(ui.keyProblem, error.message);
    setText(ui.trouble, "");
  } else if (!found?.length) {
    setText(ui.trouble, `${error?.message ?? "The server has no model that writes text."} Trying again…`);
    retryTimer = setTimeout(refreshModels, RETRY_MS);
  }
}

function tryKey(event) {
  event.preventDefault();
  useKey(ui.key.value);
  setText(ui.keyProblem, "");
  refreshModels();
}

ui.keyForm.onsubmit = ui.key.onchange = tryKey;
window.addEventListener("focus", refreshModels);
