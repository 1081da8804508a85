// OpenAI's JavaScript SDK: chat, Responses, their stream helpers and tools.

import assert from "node:assert/strict";
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const base = { model: process.env.MODEL, temperature: 0 };
const question = "What is the capital of France?";
const messages = [{ role: "user", content: question }];
const weather = {
  name: "get_weather",
  description: "Get the weather in a city.",
  strict: true,
  parameters: {
    type: "object",
    properties: { city: { type: "string" } },
    required: ["city"],
    additionalProperties: false,
  },
};

const plain = await client.chat.completions.create({ ...base, messages });
const answer = plain.choices[0].message.content;
assert.match(answer, /Paris/);
assert.equal(await client.chat.completions.stream({ ...base, messages }).finalContent(), answer);
console.log("chat:", answer);

const called = await client.chat.completions
  .stream({
    ...base,
    messages: [{ role: "user", content: "What is the weather in Oslo?" }],
    tools: [{ type: "function", function: weather }],
    tool_choice: "required",
  })
  .finalMessage();
assert.match(called.tool_calls[0].function.parsed_arguments.city, /Oslo/);
console.log("chat tool:", called.tool_calls[0].function.arguments);

let streamed = "";
const response = await client.responses
  .stream({ ...base, input: question })
  .on("response.output_text.delta", ({ delta }) => (streamed += delta))
  .finalResponse();
assert.deepEqual([response.status, streamed], ["completed", answer]);

const next = await client.responses
  .stream({
    ...base,
    previous_response_id: response.id,
    input: "What is the weather in that city?",
    tools: [{ type: "function", ...weather }],
    tool_choice: { type: "function", name: weather.name },
  })
  .finalResponse();
assert.match(next.output.at(-1).parsed_arguments.city, /Paris/);
console.log("responses tool:", next.output.at(-1).arguments);

const cut = await client.responses.create({ ...base, input: question, max_output_tokens: 2 });
assert.equal(cut.status, "incomplete");
