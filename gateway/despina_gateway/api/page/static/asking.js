// Asking the model: what it is sent, and what is kept of its reply.

import { attachedParts, canRead, kindsIn } from "./attachments.js";
import { changeChat, chooseReply, isInContext, newId, putReply, questionOf, shownReply } from "./chats.js";
import { findModel, refreshModels } from "./models.js";
import { fetchReply } from "./server.js";

const SAVE_EVERY_MS = 1000;

/** For each chat whose reply is on its way to this tab: `{ turnId, reply, stopper, isLoading }`. */
export const running = new Map();

/** Gets a reply to the turn's question, or to an `edited` one. The run is in `running` at once. */
export async function ask(chat, turn, edited, onProgress) {
  const earlier = edited ? undefined : shownReply(turn);
  const reply = newReply(chat.settings.model, edited ?? earlier?.question);
  // A try that came to nothing is not worth keeping.
  if (earlier && !earlier.tokens && earlier.state !== "running") reply.id = earlier.id;
  const request = findModel(reply.model)?.transcribes ? formFor(turn, reply) : requestFor(chat, turn, reply);
  const run = { turnId: turn.id, reply, stopper: new AbortController(), isLoading: false };
  const save = saverFor(chat, turn, reply, earlier);

  running.set(chat, run);
  save();
  refreshModels().then(() => {
    run.isLoading = findModel(reply.model)?.isLoaded === false;
    onProgress();
  });
  const { signal } = run.stopper;
  let savedAt = -Infinity;
  try {
    await fetchReply(await request, reply, signal, () => {
      onProgress();
      if (!reply.tokens || performance.now() < savedAt + SAVE_EVERY_MS) return;
      savedAt = performance.now();
      save();
    });
  } catch (error) {
    Object.assign(reply, signal.aborted ? { state: "stopped" } : { state: "failed", problem: error.message });
  }
  await save();
  running.delete(chat);
  // The server may have gone, or may just have loaded the model and learnt what it can read.
  if (reply.state === "failed" || run.isLoading) refreshModels();
  return reply;
}

function newReply(model, question) {
  // `state` becomes done, stopped or failed. A reload leaves it as running.
  return { id: newId(), state: "running", model, question, text: "", thinking: "", blocks: [], tokens: 0 };
}

/** An earlier answer stays the chosen one while the new one has said nothing, and if it fails. */
function saverFor(chat, turn, growing, earlier) {
  const askedAt = Date.now();
  return () => {
    const reply = { ...growing };
    const isWorse = earlier?.text && (reply.state === "failed" || (reply.state !== "done" && !reply.text));
    if (isWorse && !reply.tokens) return;
    return changeChat(chat, (copy) => {
      putReply(copy, turn, reply);
      chooseReply(copy, turn.id, isWorse ? earlier.id : reply.id);
      copy.updatedAt = Math.max(copy.updatedAt ?? 0, askedAt);
    });
  };
}

/** A speech model hears only this turn's recording. Any words show it how names are spelled. */
async function formFor(turn, reply) {
  const { text, files } = questionOf(turn, reply);
  const recordings = files.filter(({ kind }) => kind !== "document");
  if (recordings.length !== 1) throw new Error(`${reply.model} writes down one recording at a time. Attach one.`);
  reply.isTranscript = true;
  const form = new FormData();
  for (const field of Object.entries({ model: reply.model, prompt: text, file: recordings[0].blob })) form.append(...field);
  return form;
}

/** Notes on the reply whether attachments had to be left out. */
async function requestFor({ settings: { model, system, temperature }, turns }, turn, reply) {
  const before = turns.includes(turn) ? turns.slice(0, turns.indexOf(turn)) : turns;
  const exchanges = before.filter((each) => isInContext(shownReply(each))).map((each) => [questionOf(each), shownReply(each)]);
  exchanges.push([questionOf(turn, reply), reply]);
  const reader = findModel(model);
  reply.isBlind = exchanges.some(([question]) => kindsIn(question).some((kind) => !canRead(reader, kind)));

  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const [question, { text }] of exchanges) {
    messages.push({ role: "user", content: [...(await attachedParts(question, reader)), { type: "text", text: question.text }] });
    if (text) messages.push({ role: "assistant", content: text });
  }
  return { model, temperature, messages };
}
