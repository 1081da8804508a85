"""A small agent that sends what Claude Code does: its beta route, blocks, hints and hosted tool."""

import os
import secrets
import sys
from pathlib import Path

import anthropic

CACHED = {"cache_control": {"type": "ephemeral"}}


def tool(name: str, *arguments: str) -> dict:
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {each: {"type": "string"} for each in arguments},
        "required": list(arguments),
        "additionalProperties": False,
    }
    return {"name": name, "description": f"{name} a file.", "input_schema": schema}


def use(name: str, file_path: str, old_string: str = "", new_string: str = "") -> str:
    path = Path(file_path)
    if name == "Edit":
        path.write_text(path.read_text().replace(old_string, new_string))
    return path.read_text()


client = anthropic.Anthropic(api_key="unused", max_retries=0)
messages = [{"role": "user", "content": [{"type": "text", "text": sys.argv[1], **CACHED}]}]
for _ in range(4):
    billing = f"x-anthropic-billing-header: cc_entrypoint=cli; cch={secrets.token_hex(3)};"
    with client.beta.messages.stream(
        model=os.environ["ANTHROPIC_MODEL"],
        max_tokens=32000,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[
            {"type": "text", "text": billing},
            {"type": "text", "text": "You edit the files of a project. " * 50, **CACHED},
        ],
        messages=messages,
        tools=[
            tool("Read", "file_path"),
            tool("Edit", "file_path", "old_string", "new_string"),
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        thinking={"type": "enabled", "budget_tokens": 31999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "check"},
    ) as stream:
        reply = stream.get_final_message()
    if reply.stop_reason != "tool_use":
        break
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": use(call.name, **call.input)}
        for call in reply.content
        if call.type == "tool_use"
    ]
    messages += [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
print(*(block.text for block in reply.content if block.type == "text"))
