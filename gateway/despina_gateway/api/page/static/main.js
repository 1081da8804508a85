// The chats: which one is open, and what sending, stopping and deleting do to it.

import { currentDraft, forgetDraft, openDraft, refusesPictures, setDraft } from "./composer.js";
import { element, focusDraft, notify, ui } from "./dom.js";
import { chosenModel, refreshModels, wantModel } from "./models.js";
import { fetchReply, newReply } from "./server.js";
import { eraseChat, loadChat, loadChats, otherTabs, recall, remember, storeChat } from "./storage.js";
import { shownReply, TurnView } from "./turn.js";

const FIRST_SETTINGS = { model: "", system: "", temperature: null };
const SAVE_EVERY_MS = 1000;

/** By id. A new chat has no id, and is not here, until its first message. */
const chats = new Map();
/** For each chat whose reply is on its way, the AbortController that stops it. */
const running = new Map();
let openChat;
let views = [];
let followsReply = true;

// Showing

function show(chat) {
  openChat = chat ?? { turns: [], settings: recall("settings", FIRST_SETTINGS) };
  history.replaceState(null, "", chat ? `#${chat.id}` : location.pathname);
  notify();
  openDraft(openChat.id ?? "new");
  followsReply = true;
  showSettings();
  showTranscript();
  showChatList();
}

function showSettings() {
  const { model, system, temperature } = openChat.settings;
  wantModel(model);
  ui.system.value = system;
  if (document.activeElement !== ui.temperature) ui.temperature.value = temperature ?? "";
}

function showTranscript() {
  const { turns } = openChat;
  if (views.some((view, index) => view.turn !== turns[index])) {
    views = [];
    ui.transcript.replaceChildren();
  }
  for (const turn of turns.slice(views.length)) {
    views.push(new TurnView(turn, { edit, again, choose }));
    ui.transcript.append(views.at(-1).element);
  }
  for (const view of views.slice(0, -1)) view.update({ isLast: false, isRunning: false });
  document.title = turns.length ? `${titleOf(openChat)} · Despina` : "Despina";
  showLastTurn();
}

function showLastTurn() {
  const isRunning = running.has(openChat);
  views.at(-1)?.update({ isLast: true, isRunning });
  if (document.activeElement === (isRunning ? ui.send : ui.stop)) focusDraft();
  ui.send.hidden = isRunning;
  ui.stop.hidden = !isRunning;
  scrollAlong();
}

function scrollAlong() {
  if (followsReply) ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

function showChatList() {
  const words = ui.search.value.trim().toLowerCase();
  const matches = (turn) => `${turn.text}\n${shownReply(turn).text}`.toLowerCase().includes(words);
  const found = [...chats.values()].filter((chat) => !words || chat.turns.some(matches));
  ui.chatList.replaceChildren(...found.sort((a, b) => b.updatedAt - a.updatedAt).map(chatRow));
}

function chatRow(chat) {
  const title = titleOf(chat);
  const link = element("a", { href: `#${chat.id}`, dir: "auto", title }, title);
  link.ariaCurrent = chat === openChat;
  link.onclick = () => ui.sidebar.hidePopover();
  const remove = element("button", { className: "quiet small", ariaLabel: `Delete ${title}` }, "×");
  remove.onclick = () => deleteChat(chat);
  return element("li", { className: running.has(chat) ? "running" : "" }, link, remove);
}

function titleOf({ turns: [first] }) {
  return first?.text.trim().slice(0, 100) || (first ? "A picture" : "An empty chat");
}

// Changing a chat

function save(chat) {
  if (chats.get(chat.id) === chat) storeChat(chat);
}

function send() {
  const { text, pictures } = currentDraft();
  if (running.has(openChat) || !(text.trim() || pictures.length)) return;
  if (pictures.length && refusesPictures()) return;
  setDraft({ text: "", pictures: [] });
  if (!openChat.id) {
    openChat.id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
    chats.set(openChat.id, openChat);
    history.replaceState(null, "", `#${openChat.id}`);
    openDraft(openChat.id);
  }
  openChat.turns.push({ text, pictures, replies: [] });
  again();
}

/** Asks for a reply to the last question. Its earlier replies are kept, if they said anything. */
async function again() {
  const chat = openChat;
  const turn = chat.turns.at(-1);
  if (ui.model.value !== chat.settings.model) changeSettings({ model: ui.model.value });
  const reply = newReply(chat.settings.model);
  reply.isBlind = chosenModel()?.readsPictures === false && chat.turns.some((each) => each.pictures.length);
  turn.replies = [...turn.replies.filter(({ tokens }) => tokens), reply];
  turn.shown = turn.replies.length - 1;
  chat.updatedAt = Date.now();

  const stopper = new AbortController();
  running.set(chat, stopper);
  notify();
  followsReply = true;
  focusDraft();
  changed(chat);
  const saver = setInterval(save, SAVE_EVERY_MS, chat);
  try {
    await fetchReply(requestFor(chat, reply.isBlind), reply, stopper.signal, () => chat === openChat && showLastTurn());
  } catch (error) {
    Object.assign(reply, stopper.signal.aborted ? { state: "stopped" } : { state: "failed", problem: error.message });
  }
  clearInterval(saver);
  running.delete(chat);
  changed(chat);
  // The server may have gone, or may just have loaded the model and learnt what it can read.
  if (reply.state === "failed" || chosenModel()?.readsPictures === undefined) refreshModels();
}

function requestFor({ settings: { model, system, temperature }, turns }, isBlind) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    const images = isBlind ? [] : turn.pictures.map((url) => ({ type: "image_url", image_url: { url } }));
    messages.push({ role: "user", content: [...images, { type: "text", text: turn.text }] });
    const { text } = shownReply(turn);
    if (text) messages.push({ role: "assistant", content: text });
  }
  return { model, temperature, messages };
}

function changed(chat) {
  save(chat);
  showTranscript();
  showChatList();
}

function stop() {
  running.get(openChat)?.abort();
  focusDraft();
}

/** Takes the last question back into the box, ahead of anything that is there. */
function edit() {
  const [chat, draft] = [openChat, currentDraft()];
  const turn = chat.turns.pop();
  setDraft({
    text: [turn.text, draft.text].filter(Boolean).join("\n\n"),
    pictures: [...turn.pictures, ...draft.pictures],
  });
  changed(chat);
  offerUndo("Your last message is back in the box.", () => {
    chat.turns.push(turn);
    setDraft(draft);
    changed(chat);
  });
}

function choose(index) {
  const turn = openChat.turns.at(-1);
  if (turn.replies[index]) turn.shown = index;
  changed(openChat);
}

function changeSettings(changes) {
  openChat.settings = { ...openChat.settings, ...changes };
  remember("settings", openChat.settings);
  save(openChat);
  showSettings();
}

function deleteChat(chat) {
  running.get(chat)?.abort();
  chats.delete(chat.id);
  eraseChat(chat);
  if (chat === openChat) show();
  forgetDraft(chat.id);
  showChatList();
  ui.sidebar.hidePopover();
  offerUndo("The chat was deleted.", () => {
    chats.set(chat.id, chat);
    changed(chat);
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
ui.stop.onclick = stop;
ui.draft.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
ui.newChat.onclick = () => {
  stop();
  if (openChat.id) history.pushState(null, "");
  show();
};
ui.model.onchange = () => changeSettings({ model: ui.model.value });
ui.system.oninput = () => changeSettings({ system: ui.system.value });
ui.temperature.oninput = () => changeSettings({ temperature: ui.temperature.value ? ui.temperature.valueAsNumber : null });
ui.search.oninput = showChatList;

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
  const stored = await loadChat(id);
  const known = chats.get(id);
  if (running.has(known)) return;
  if (stored) chats.set(id, Object.assign(known ?? {}, stored));
  else chats.delete(id);
  if (known === openChat && !stored) show();
  showSettings();
  showTranscript();
  showChatList();
};

const showAddressed = () => show(chats.get(location.hash.slice(1)));
window.addEventListener("popstate", showAddressed);

for (const chat of await loadChats()) chats.set(chat.id, chat);
const typedEarly = ui.draft.value;
showAddressed();
if (typedEarly) setDraft({ ...currentDraft(), text: currentDraft().text + typedEarly });
refreshModels();
