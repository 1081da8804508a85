// One question and its reply, on the screen.

import { copy, fromTree, setText, thumbnail, ui } from "./dom.js";

export const shownReply = (turn) => turn.replies[turn.shown];

export class TurnView {
  /** `actions` has `edit`, `again` and `choose`, which takes the index of another reply. */
  constructor(turn, actions) {
    this.turn = turn;
    this.element = ui.turnTemplate.content.firstElementChild.cloneNode(true);
    const named = [...this.element.querySelectorAll("[data-part]")];
    const parts = (this.parts = Object.fromEntries(named.map((part) => [part.dataset.part, part])));
    this.blocks = [];

    parts.question.textContent = turn.text;
    parts.pictures.append(...turn.pictures.map(thumbnail));
    parts.edit.onclick = actions.edit;
    parts.again.onclick = actions.again;
    parts.previous.onclick = () => actions.choose(turn.shown - 1);
    parts.next.onclick = () => actions.choose(turn.shown + 1);
    parts.copy.onclick = () => copy(shownReply(turn).text, parts.copy);
  }

  update({ isLast, isRunning }) {
    const { parts, turn } = this;
    const reply = shownReply(turn);
    const canChange = isLast && !isRunning;
    parts.reply.ariaBusy = isRunning;
    this.showAnswer(reply.blocks);
    this.showProgress(reply, isRunning);

    parts.thinking.hidden = !reply.thinking.trim();
    setText(parts.thinkingTitle, isRunning && !reply.text ? "Thinking…" : "Thoughts");
    setText(parts.thoughts, reply.thinking.trim());
    setText(parts.problem, reply.problem ?? "");
    setText(parts.facts, factsOf(reply, isRunning).join(" · "));

    parts.edit.hidden = parts.again.hidden = !canChange;
    setText(parts.again, reply.state === "failed" || !reply.tokens ? "Retry" : "Regenerate");
    parts.copy.hidden = isRunning || !reply.text;
    parts.versions.hidden = !canChange || turn.replies.length < 2;
    setText(parts.version, `${turn.shown + 1} of ${turn.replies.length}`);
    parts.previous.ariaDisabled = turn.shown === 0;
    parts.next.ariaDisabled = turn.shown === turn.replies.length - 1;
  }

  /** Unchanged blocks keep their elements, so that they can be selected while the reply grows. */
  showAnswer(blocks) {
    const { answer } = this.parts;
    let numKept = 0;
    while (numKept < blocks.length && blocks[numKept] === this.blocks[numKept]) numKept++;
    while (answer.children.length > numKept) answer.lastChild.remove();
    answer.append(...blocks.slice(numKept).map((block) => Object.assign(fromTree(block), { dir: "auto" })));
    this.blocks = blocks;
  }

  showProgress({ read, tokens }, isRunning) {
    const { waiting, progress, status } = this.parts;
    waiting.hidden = !isRunning || tokens > 0;
    if (read?.done) progress.value = read.done / read.total;
    else progress.removeAttribute("value");
    const counts = read && `${read.done.toLocaleString()} of ${read.total.toLocaleString()} tokens`;
    setText(status, counts ? `Reading the prompt: ${counts}` : "Waiting for the model…");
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
    reply.isBlind && "earlier pictures were left out",
    reply.isCut && "cut at the length limit",
    state === "stopped" && "stopped",
    state === "running" && !isRunning && "unfinished",
  ].filter(Boolean);
}
