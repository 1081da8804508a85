// This tab's copy of the chats, which storage.js describes. Turns and replies are only ever added.

import { loadChat, storeChange } from "./storage.js";

/** By id. A new chat has no id, and is not here, until its first message. */
export const chats = new Map();
/** For each read that is under way, `{ id, missed }`: the changes made here since it began. */
const reads = new Set();

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const findTurn = (chat, id) => chat.turns.find((turn) => turn.id === id);
export const shownReply = (turn) => turn.replies[turn.shown];
export const questionOf = (turn, reply = shownReply(turn)) => reply.question ?? turn;

/** A question that the model never took in could get every later one refused too. */
export const isInContext = (reply) => Boolean(reply.read || reply.text);

export function titleOf({ turns: [first] }) {
  if (!first) return "An empty chat";
  const { text, files } = questionOf(first);
  return text.trim().slice(0, 100) || files[0]?.name || "A picture";
}

/** `change` is made to this copy at once, and then to the stored one, which may be newer. */
export async function changeChat(chat, change = () => {}) {
  for (const { id, missed } of reads) if (id === chat.id) missed.push(change);
  change(chat);
  if (chats.get(chat.id) === chat) await storeChange(chat, change);
}

/** Adds the reply, or brings it up to date. Its turn is added too, if it is new. */
export function putReply(chat, { id, text, pictures, files }, reply) {
  if (!findTurn(chat, id)) chat.turns.push({ id, text, pictures, files, replies: [], shown: 0 });
  const { replies } = findTurn(chat, id);
  const index = replies.findIndex((each) => each.id === reply.id);
  replies[index < 0 ? replies.length : index] = reply;
}

export function chooseReply(chat, turnId, replyId) {
  const turn = findTurn(chat, turnId);
  const index = turn?.replies.findIndex(({ id }) => id === replyId);
  if (index >= 0) turn.shown = index;
}

/** Takes in what another tab has done to a chat. */
export async function reloadChat(id) {
  const read = { id, missed: [] };
  reads.add(read);
  const stored = await loadChat(id);
  reads.delete(read);
  if (stored) {
    for (const change of read.missed) change(stored);
    chats.set(id, Object.assign(chats.get(id) ?? {}, stored));
  } else if (!read.missed.length) chats.delete(id); // Else a change has stored it again.
}
