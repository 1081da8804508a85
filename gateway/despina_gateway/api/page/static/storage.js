// What outlasts a reload. Chats are in IndexedDB, which has room for their attachments.
//
// chat:  { id, updatedAt, settings: { model, system, temperature }, turns }
// turn:  { id, text, pictures, files, replies, shown }, where `shown` is an index into `replies`
// reply: { id, state, model, text, thinking, blocks, tokens, ... }; see `newReply` in asking.js.
//        One that answers an edit of the turn's question has `question: { text, pictures, files }`.

import { notify } from "./dom.js";

const withoutFiles = (key, value) => (key === "files" ? [] : value);

/** A small value, without any files in it. These are written at once, and an empty one is removed. */
export function remember(name, value, place = "localStorage") {
  try {
    if (!value || value.length === 0) window[place].removeItem(`despina.${name}`);
    else window[place].setItem(`despina.${name}`, JSON.stringify(value, withoutFiles));
  } catch {
    warnOfStorage();
  }
}

export function recall(name, otherwise, place = "localStorage") {
  try {
    return JSON.parse(window[place].getItem(`despina.${name}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function warnOfStorage() {
  notify("This browser's storage is full or turned off, so a reload will lose your latest work.");
}

/** Tells the other tabs the id of a chat that has changed. */
export const otherTabs = new BroadcastChannel("despina.chats");

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("despina");
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, act) {
  try {
    const transaction = (await database).transaction("chats", mode);
    const request = act(transaction.objectStore("chats"));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch {
    warnOfStorage();
  }
}

/** The first release to store chats gave their turns and replies no ids, and questions no files. */
function completed(chat) {
  for (const [index, turn] of chat.turns.entries()) {
    turn.id ??= `${index}`;
    turn.replies.forEach((reply, place) => (reply.id ??= `${place}`));
    for (const question of [turn, ...turn.replies.map((reply) => reply.question)]) if (question) question.files ??= [];
  }
  return chat;
}

export const loadChats = async () => (await transact("readonly", (store) => store.getAll()))?.map(completed) ?? [];
export const loadChat = (id) => transact("readonly", (store) => store.get(id)).then((chat) => chat && completed(chat));

/** Makes the change to the stored chat, and so keeps what other tabs have done to it. */
export async function storeChange(chat, change) {
  await transact("readwrite", (store) => {
    const reading = store.get(chat.id);
    reading.onsuccess = () => {
      const stored = reading.result;
      if (stored) change(completed(stored));
      store.put(stored ?? chat);
    };
    return reading;
  });
  otherTabs.postMessage(chat.id);
}

export async function eraseChat(chat) {
  await transact("readwrite", (store) => store.delete(chat.id));
  otherTabs.postMessage(chat.id);
}
