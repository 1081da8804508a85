// The list of chats.

import { running } from "./asking.js";
import { chats, questionOf, shownReply, titleOf } from "./chats.js";
import { element, isSameList, setText, ui } from "./dom.js";

/** A chat keeps its row, so that neither the focus nor a click is lost when the list changes. */
const chatRows = new WeakMap();

/** `actions` has `open` and `remove`, which take a chat. */
export function listChats(current, actions) {
  const words = ui.search.value.trim().toLowerCase();
  const matches = (turn) => `${questionOf(turn).text}\n${shownReply(turn).text}`.toLowerCase().includes(words);
  const found = [...chats.values()].filter((chat) => !words || chat.turns.some(matches));
  const rows = found.sort((a, b) => b.updatedAt - a.updatedAt).map((chat) => chatRow(chat, chat === current, actions));
  if (isSameList(rows, [...ui.chatList.children])) return;
  const focused = document.activeElement;
  ui.chatList.replaceChildren(...rows);
  if (ui.chatList.contains(focused)) focused.focus();
}

function chatRow(chat, isCurrent, actions) {
  if (!chatRows.has(chat)) chatRows.set(chat, newChatRow(chat, actions));
  const row = chatRows.get(chat);
  const [link, remove] = row.children;
  const title = titleOf(chat);
  setText(link, title);
  Object.assign(link, { title, ariaCurrent: isCurrent });
  remove.ariaLabel = `Delete ${title}`;
  row.classList.toggle("running", running.has(chat));
  return row;
}

function newChatRow(chat, actions) {
  const link = element("a", { href: `#${chat.id}`, dir: "auto" });
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // It opens in another tab.
    event.preventDefault();
    ui.sidebar.hidePopover();
    actions.open(chat);
  };
  const remove = element("button", { className: "quiet small" }, "×");
  remove.onclick = () => {
    ui.sidebar.hidePopover();
    actions.remove(chat);
  };
  return element("li", {}, link, remove);
}
