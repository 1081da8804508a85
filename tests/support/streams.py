"""Streams that a test interrupts, and what they came to."""

import json
from typing import NamedTuple

from tests.support.gateway import eventually


class Outcome(NamedTuple):
    texts: dict[int, str]
    logprobs: list[float]
    error: str | None


class Stream:
    """An accepted completion whose first token has come."""

    @classmethod
    async def begin(cls, client, **fields):
        self = cls()
        self.response = await client.stream(**{"ignore_eos": True} | fields)
        self._read = await self.response.content.readline()
        return self

    async def outcome(self):
        lines = (self._read + await self.response.content.read()).split(b"\n")
        events = [json.loads(line[len("data: ") :]) for line in lines if line[:7] == b"data: {"]
        texts, logprobs = {}, []
        choices = [choice for event in events for choice in event.get("choices", [])]
        for choice in sorted(choices, key=lambda choice: choice["index"]):
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
            logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
        return Outcome(texts, logprobs, events[-1].get("error", {}).get("message"))


async def running_by_engine(client):
    samples = await client.metrics()
    return {s.labels["engine"]: s.value for s in samples if s.name == "vllm:num_requests_running"}


async def wait_for_decoders(client, count):
    async def are_there():
        return len((await client.get("/v1/status"))["decoders"]) == count

    await eventually(are_there)


async def later_turn_hits(client, topic, num_turns=4):
    """For each turn after a chat's first, whether the whole turn before it was found cached."""
    messages, hits, earlier = [{"role": "system", "content": "You are terse. " * 4}], [], None
    for turn in range(num_turns):
        messages.append({"role": "user", "content": f"{topic}, part {turn}. " * 5})
        body = {"messages": messages, "max_tokens": 16}
        reply = await (await client.send("POST", "/v1/chat/completions", json=body)).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        usage = reply["usage"]
        if earlier:
            hits.append(usage["prompt_tokens_details"]["cached_tokens"] >= earlier // 16 * 16)
        earlier = usage["prompt_tokens"]
    return hits
