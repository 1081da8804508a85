// Which chat is open, and what sending, stopping and deleting do to it.

import { ask, running } from "./asking.js";
import { kindsIn } from "./attachments.js";
import { changeChat, chats, chooseReply, findTurn, newId, questionOf, reloadChat, shownReply, titleOf } from "./chats.js";
import { changeDraft, currentDraft, endDraft, filesAreIn, openDraft, refusalOf, startEdit } from "./composer.js";
import { element, focusDraft, notify, setText, ui } from "./dom.js";
import { keepDraft, NO_DRAFT, takeDraft } from "./drafts.js";
import { refreshModels, wantModel } from "./models.js";
import { listChats } from "./sidebar.js";
import { eraseChat, loadChats, otherTabs, recall, remember } from "./storage.js";
import { TurnView } from "./turn.js";

const settingsForNewChats = () => recall("settings", { model: "", system: "", temperature: null });

let openChat;
const views = [];
let followsReply = true;
let progressFrame;

// Showing

function show(chat) {
  openChat = chat ?? { turns: [], settings: settingsForNewChats() };
  history.replaceState(null, "", chat ? `#${chat.id}` : location.pathname);
  notify();
  openDraft(openChat.id ?? "new");
  followsReply = true;
  for (const view of views.splice(0)) view.element.remove();
  showSettings();
  showChats();
}

function goTo(chat) {
  if (chat?.id !== openChat.id) history.pushState(null, "");
  show(chat);
  focusDraft();
}

function showSettings() {
  const { model, system, temperature } = openChat.settings;
  wantModel(model);
  if (ui.system.value !== system) ui.system.value = system;
  setText(ui.instructions, system.trim() && `System prompt: ${system}`);
  if (document.activeElement !== ui.temperature) ui.temperature.value = temperature ?? "";
}

function showChats() {
  const { turns } = openChat;
  for (const view of views.splice(turns.length)) view.element.remove();
  while (views.length < turns.length) {
    views.push(new TurnView({ edit, again, choose }));
    ui.transcript.append(views.at(-1).element);
  }
  turns.forEach(showTurn);
  document.title = turns.length ? `${titleOf(openChat)} · Despina` : "Despina";
  const isRunning = running.has(openChat);
  if (document.activeElement === (isRunning ? ui.send : ui.stop)) focusDraft();
  ui.send.hidden = isRunning;
  ui.stop.hidden = !isRunning;
  listChats(openChat, { open: goTo, remove: deleteChat });
  scrollAlong();
}

function showTurn(turn) {
  const { turns } = openChat;
  views[turns.indexOf(turn)]?.update(turn, turn === turns.at(-1), running.get(openChat));
}

/** Once a frame, however fast the tokens come. */
function showProgress() {
  cancelAnimationFrame(progressFrame);
  progressFrame = requestAnimationFrame(() => {
    showTurn(findTurn(openChat, running.get(openChat)?.turnId));
    scrollAlong();
  });
}

/** Not while something is pressed, which would slide out from under the pointer. */
function scrollAlong() {
  if (followsReply && !ui.scroller.matches(":active")) ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

// Changing a chat

async function send() {
  const chat = openChat;
  if (!(await filesAreIn()) || chat !== openChat) return;
  const { edit, ...question } = currentDraft();
  if (running.has(chat) || !(question.text.trim() || kindsIn(question).length)) return;
  const refusal = refusalOf(question);
  if (refusal) return notify(refusal);
  endDraft();
  if (!chat.id) {
    chats.set((chat.id = newId()), chat);
    history.replaceState(null, "", `#${chat.id}`);
    openDraft(chat.id);
  }
  const editedTurn = findTurn(chat, edit?.turnId);
  if (editedTurn) again(editedTurn, question);
  else again({ id: newId(), ...question, replies: [] });
}

async function again(turn, edited) {
  const chat = openChat;
  if (ui.model.value !== chat.settings.model) changeSettings({ model: ui.model.value });
  notify();
  const asking = ask(chat, turn, edited, showProgress);
  followsReply = true;
  focusDraft();
  showChats();
  const { id, problem } = await asking;
  showChats();
  if (problem && chat === openChat && shownReply(findTurn(chat, turn.id)).id !== id) notify(`${problem} The earlier reply stays.`);
}

/** Returns whether there was a reply to stop. */
function stop(chat = openChat) {
  running.get(chat)?.stopper.abort();
  return running.has(chat);
}

function edit(turn) {
  startEdit(turn.id, questionOf(turn));
}

function choose(turn, reply) {
  if (reply) changeChat(openChat, (copy) => chooseReply(copy, turn.id, reply.id));
  showChats();
}

/** New chats get only what was changed, and not the rest of this chat's settings. */
function changeSettings(changes) {
  changeChat(openChat, (copy) => Object.assign(copy.settings, changes));
  remember("settings", { ...settingsForNewChats(), ...changes });
  showSettings();
}

function deleteChat(chat) {
  stop(chat);
  chats.delete(chat.id);
  eraseChat(chat);
  if (chat === openChat) show();
  const unsent = takeDraft(chat.id);
  keepDraft(chat.id, NO_DRAFT);
  showChats();
  offerUndo("The chat was deleted.", () => {
    chats.set(chat.id, chat);
    keepDraft(chat.id, unsent);
    changeChat(chat);
    showChats();
  });
}

/** The offer lasts until the next notice, message or change of chat. */
function offerUndo(words, undo) {
  const button = element("button", { className: "small" }, "Undo");
  button.onclick = () => {
    notify();
    undo();
    focusDraft();
  };
  notify(words, button);
  focusDraft();
}

// Listening

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  send();
};
ui.stop.onclick = () => stop() && focusDraft();
document.addEventListener("keydown", (event) => {
  const closesSomethingElse = event.isComposing || event.target === ui.search || document.querySelector(":popover-open");
  if (event.key === "Escape" && !closesSomethingElse) stop();
});
ui.newChat.onclick = () => {
  const wasRunning = stop();
  goTo();
  if (wasRunning) notify("The other chat's reply was stopped. What it had written is kept.");
};
ui.model.onchange = () => changeSettings({ model: ui.model.value });
ui.system.oninput = () => changeSettings({ system: ui.system.value });
ui.temperature.oninput = () => changeSettings({ temperature: ui.temperature.value ? ui.temperature.valueAsNumber : null });
ui.search.oninput = showChats;

// After a double click's first half, another button is under the pointer: Stop, in Send's place.
const ignoreSecondClick = (event) => {
  if (event.detail < 2 || !event.target.closest("#send, #stop, #chatList button")) return;
  event.preventDefault();
  event.stopPropagation();
};
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreSecondClick, { capture: true });

let lastScrollTop = 0;
ui.scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = ui.scroller;
  if (scrollHeight - scrollTop - clientHeight < 4) followsReply = true;
  else if (scrollTop < lastScrollTop) followsReply = false;
  lastScrollTop = scrollTop;
};
const resizes = new ResizeObserver(scrollAlong);
for (const box of [ui.scroller, ui.transcript]) resizes.observe(box);

otherTabs.onmessage = async ({ data: id }) => {
  const known = chats.get(id);
  await reloadChat(id);
  if (!openChat) return;
  if (known && !chats.has(id)) stop(known);
  if (known === openChat && !chats.has(id)) {
    show();
    notify("That chat was deleted in another tab.");
  }
  showSettings();
  showChats();
};

const showAddressed = () => show(chats.get(location.hash.slice(1)));
window.addEventListener("popstate", showAddressed);

for (const chat of await loadChats()) chats.set(chat.id, chat);
const typedEarly = ui.draft.value;
showAddressed();
if (typedEarly) changeDraft({ text: currentDraft().text + typedEarly });
refreshModels();
