// Calls to the gateway. Each failure is a ServerError, in words for the person at the page.

import { recall, remember } from "./storage.js";

// The page may be served under a proxy's prefix.
const root = location.origin + location.pathname.replace(/\/?$/, "/");

const UNREACHABLE = "The server cannot be reached.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";

export class ServerError extends Error {
  constructor(message, needsKey = false) {
    super(message);
    this.needsKey = needsKey;
  }
}

let apiKey = recall("key", "", "sessionStorage");

/** The key is kept until the tab is closed. */
export function useKey(key) {
  apiKey = key.trim();
  remember("key", apiKey, "sessionStorage");
}

async function call(path, options = {}) {
  const headers = { ...options.headers, "X-Despina-Page": "1" };
  // A header holds bytes, and `fetch` throws on any other character.
  if (apiKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  const response = await fetch(root + path, { ...options, headers }).catch(() => {
    throw new ServerError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new ServerError(headers.Authorization ? "That key was not accepted." : "This server needs an API key.", true);
  }
  const { error } = await response.json().catch(() => ({}));
  throw explained(error ?? `${UNREACHABLE} A proxy answered ${response.status}.`);
}

function explained(error) {
  const plainWords = {
    model_not_found: "The server no longer has this model.",
    queue_full: "The server is too busy. Try again in a moment.",
    unavailable: `The model is not running at the moment. ${error.message}`,
    context_length_exceeded: `This message is too long for the model. ${error.message}`,
  };
  return new ServerError(plainWords[error.code] ?? error.message ?? error);
}

/** Each is `{ id, isLoaded, transcribes, reads }`. The last has kinds of attachment, or is null while it is unknown. */
export async function fetchModels() {
  return (await call("page/models")).json().catch(() => {
    throw new ServerError(UNREACHABLE);
  });
}

/** Fills in `reply` as the model writes it, and calls `onChange` each time. A form asks for a transcript. */
export async function fetchReply(request, reply, signal, onChange) {
  const sentAt = performance.now();
  const response = await (request instanceof FormData
    ? call("page/transcript", { method: "POST", body: request, signal })
    : call("page/reply", { method: "POST", body: JSON.stringify(request), headers: { "Content-Type": "application/json" }, signal }));
  let first = null;
  for await (const { error, added, ...facts } of linesOf(response)) {
    if (error) throw explained(error);
    Object.assign(reply, facts);
    if (added) {
      reply.text += added.text;
      reply.thinking += added.thinking;
      reply.tokens += added.tokens;
      reply.blocks = [...reply.blocks.slice(0, added.firstBlock), ...added.blocks];
      const now = performance.now();
      first ??= { at: now, tokens: reply.tokens };
      reply.firstTokenMs = first.at - sentAt;
      reply.tokensPerSecond = now > first.at ? (1000 * (reply.tokens - first.tokens)) / (now - first.at) : 0;
    }
    onChange();
  }
  if (reply.state !== "done") throw new ServerError(CUT_OFF);
}

/** A broken stream just ends. The caller knows a whole one by its last line. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}
