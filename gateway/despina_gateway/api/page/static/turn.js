// One question and its reply, on the screen.

import { fileLabel, thumbnail } from "./attachments.js";
import { isInContext, questionOf, shownReply } from "./chats.js";
import { copy, isSameList, setText, ui } from "./dom.js";
import { showTrees } from "./trees.js";

export class TurnView {
  /** `actions` has `edit`, `again` and `choose`. Each takes the turn, and `choose` another of its replies. */
  constructor(actions) {
    this.element = ui.turnTemplate.content.firstElementChild.cloneNode(true);
    const named = [...this.element.querySelectorAll("[data-part]")];
    const parts = (this.parts = Object.fromEntries(named.map((part) => [part.dataset.part, part])));
    this.attached = [];
    this.blocks = [];

    const step = (by) => actions.choose(this.turn, this.turn.replies[this.turn.shown + by]);
    parts.edit.onclick = () => actions.edit(this.turn);
    parts.again.onclick = () => actions.again(this.turn);
    parts.previous.onclick = () => step(-1);
    parts.next.onclick = () => step(1);
    parts.copy.onclick = () => copy(shownReply(this.turn).text, parts.copy);
  }

  /** `run` is the chat's reply that is on its way, if there is one. */
  update(turn, isLast, run) {
    const { parts } = this;
    const isRunning = run?.turnId === turn.id;
    const reply = isRunning ? run.reply : shownReply(turn);
    this.turn = turn;
    parts.reply.ariaBusy = isRunning;
    this.showQuestion(questionOf(turn, reply));
    this.showAnswer(reply.blocks);
    parts.waiting.hidden = !isRunning || reply.tokens > 0;
    if (!parts.waiting.hidden) this.showProgress(run);

    parts.thinking.hidden = !reply.thinking.trim();
    setText(parts.thinkingTitle, isRunning && !reply.text ? "Thinking…" : "Thoughts");
    setText(parts.thoughts, reply.thinking.trim());
    setText(parts.problem, reply.problem ?? "");
    setText(parts.facts, factsOf(reply, isRunning).join(" · "));

    parts.edit.hidden = parts.again.hidden = !isLast || Boolean(run);
    setText(parts.again, reply.state === "failed" || !reply.tokens ? "Retry" : "Regenerate");
    parts.copy.hidden = isRunning || !reply.text;
    parts.versions.hidden = isRunning || turn.replies.length < 2;
    setText(parts.version, `${turn.shown + 1} of ${turn.replies.length}`);
    parts.previous.ariaDisabled = turn.shown === 0;
    parts.next.ariaDisabled = turn.shown === turn.replies.length - 1;
  }

  showQuestion({ text, pictures, files }) {
    setText(this.parts.question, text);
    const attached = [...pictures, ...files];
    if (!isSameList(attached, this.attached)) this.parts.attached.replaceChildren(...pictures.map(thumbnail), ...files.map(fileLabel));
    this.attached = attached;
  }

  showAnswer(blocks) {
    showTrees(this.parts.answer, blocks, this.blocks);
    for (const block of this.parts.answer.children) block.dir ||= "auto";
    this.blocks = blocks;
  }

  showProgress({ reply: { read, model, isTranscript }, isLoading }) {
    const { progress, status } = this.parts;
    if (read?.done) progress.value = read.done / read.total;
    else progress.removeAttribute("value");
    if (read && isTranscript) setText(status, "Listening…");
    else if (read) setText(status, `Reading the prompt: ${read.done.toLocaleString()} of ${read.total.toLocaleString()} tokens`);
    else setText(status, isLoading ? `Loading ${model}…` : "Waiting for the model…");
  }
}

function factsOf(reply, isRunning) {
  const { model, tokens, tokensPerSecond, firstTokenMs, state } = reply;
  return [
    model,
    tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    tokens && `first token in ${(firstTokenMs / 1000).toFixed(2)} s`,
    reply.leftOut && "the oldest messages no longer fit, and were left out",
    reply.isBlind && "attachments that this model cannot read were left out",
    reply.isTranscript && state === "done" && !tokens && "no speech was heard",
    reply.isCut && "cut at the length limit",
    state === "stopped" && "stopped",
    state === "running" && !isRunning && "unfinished",
    !isInContext(reply) && !isRunning && "this question is not sent with later ones",
  ].filter(Boolean);
}
