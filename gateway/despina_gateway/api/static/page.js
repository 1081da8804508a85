// Whatever a model or a server says reaches the page as text nodes, never as markup.

const { model, key, clear, transcript, problem, composer, draft, send, stop } = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((element) => [element.id, element]),
);

// The page may be served under a proxy's prefix.
const root = location.origin + location.pathname.replace(/\/?$/, "/");

let messages = [];
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", "X-Despina-Page": "1" };
  if (key.value) headers.Authorization = `Bearer ${key.value.trim()}`;
  const response = await fetch(root + path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    key.hidden = false;
    key.focus();
    throw new Error("This server needs an API key. Enter a valid one above.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

class Reply {
  constructor() {
    this.element = add(transcript, "article", "assistant");
    this.thinking = add(this.element, "div", "thinking");
    this.text = add(this.element, "div", "text");
    this.speed = add(this.element, "div", "speed", "Waiting…");
    this.sentAt = performance.now();
    this.first = null;
  }

  show({ choices: [choice], usage }) {
    const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 80;
    if (choice.delta.reasoning) this.thinking.append(choice.delta.reasoning);
    if (choice.delta.content) this.text.append(choice.delta.content);
    this.showSpeed(usage.completion_tokens);
    if (choice.finish_reason === "length") this.speed.append(" · cut at the length limit");
    if (following) transcript.scrollTop = transcript.scrollHeight;
  }

  showSpeed(tokens) {
    const now = performance.now();
    this.first ??= { at: now, tokens };
    const facts = [`first token in ${Math.round(this.first.at - this.sentAt)} ms`, `${tokens} tokens`];
    if (now > this.first.at) {
      const rate = (1000 * (tokens - this.first.tokens)) / (now - this.first.at);
      facts.push(`${rate.toFixed(1)} tokens/s`);
    }
    this.speed.textContent = facts.join(" · ");
  }
}

async function stream(reply, conversation, signal) {
  const body = JSON.stringify({
    model: model.value || null,
    messages: conversation,
    stream: true,
    stream_options: { continuous_usage_stats: true },
  });
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of chunksOf(response)) reply.show(chunk);
  } catch (error) {
    if (!signal.aborted) problem.textContent = error.message;
    reply.speed.append(" · stopped");
  }
}

async function ask(content) {
  const conversation = messages;
  const question = add(transcript, "article", "user", content);
  const reply = new Reply();
  transcript.scrollTop = transcript.scrollHeight;
  conversation.push({ role: "user", content });
  await stream(reply, conversation, running.signal);
  if (reply.first) {
    conversation.push({ role: "assistant", content: reply.text.textContent });
    return;
  }
  // Nothing came of it, so the question goes back to where it can be edited.
  conversation.pop();
  question.remove();
  reply.element.remove();
  draft.value ||= content;
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
}

async function listModels() {
  problem.textContent = "";
  try {
    const { data } = await (await call("v1/models")).json();
    const writers = data.filter(({ task }) => task !== "embed");
    model.replaceChildren(...writers.map(({ id }) => new Option(id, id)));
    draft.focus();
  } catch (error) {
    problem.textContent = error.message;
  }
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = draft.value;
  if (running || !content.trim()) return;
  draft.value = problem.textContent = "";
  setRunning(new AbortController());
  await ask(content);
  setRunning(null);
});

draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

stop.addEventListener("click", () => running?.abort());
key.addEventListener("change", listModels);

clear.addEventListener("click", () => {
  running?.abort();
  messages = [];
  problem.textContent = "";
  transcript.replaceChildren();
  draft.focus();
});

listModels();
