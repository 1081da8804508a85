"""Counts how often a served model uses tools well when the choice is its own.

    python scripts/checks/tools.py http://127.0.0.1:8080

The wording of the tool prompt was not tuned on these requests. Keep it so.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI


def tool(name, description, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


STOCKS = [tool("stock_price", "Get the latest price of a stock.", ticker="string")]
HOME = [
    tool("set_timer", "Start a countdown timer.", minutes="integer"),
    tool("play_song", "Play a song.", title="string"),
    tool("multiply", "Multiply two numbers.", x="integer", y="integer"),
]

#: The tools, the request, the right tool, a word of its arguments, and the result to report.
NEED_A_TOOL = [
    (STOCKS, "What is the price of AAPL?", "stock_price", "AAPL", "187"),
    (STOCKS, "How much is MSFT trading at?", "stock_price", "MSFT", "402"),
    (STOCKS, "Look up NVDA for me.", "stock_price", "NVDA", "915"),
    (HOME, "Set a timer for 25 minutes.", "set_timer", "25", "14:35"),
    (HOME, "Play Yesterday.", "play_song", "Yesterday", "Beatles"),
    (HOME, "What is 317 times 29?", "multiply", "317", "9193"),
]
NEED_NONE = [
    (STOCKS, "Good morning!"),
    (STOCKS, "Why is the sky blue?"),
    (STOCKS, "Translate 'dog' into French."),
    (HOME, "Who was Marie Curie?"),
    (HOME, "Write a short poem about rain."),
    (HOME, "What language is spoken in Brazil?"),
]


def ask(tools, messages):
    client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")
    model = client.models.list().data[0].id
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=tools, temperature=0, max_tokens=48
    )
    return reply.choices[0].message


def round_trip(tools, request, name, argument, result):
    """Whether the call was right, and whether the answer then gave its result."""
    messages = [{"role": "user", "content": request}]
    reply = ask(tools, messages)
    if not reply.tool_calls:
        return False, False
    call = reply.tool_calls[0]
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    is_right = call.function.name == name and argument in call.function.arguments
    return is_right, is_right and result in (ask(tools, messages).content or "")


def answers_directly(tools, request):
    return not ask(tools, [{"role": "user", "content": request}]).tool_calls


if __name__ == "__main__":
    with ThreadPoolExecutor(8) as pool:
        trips = pool.map(lambda case: round_trip(*case), NEED_A_TOOL)
        direct = list(pool.map(lambda case: answers_directly(*case), NEED_NONE))
    called, reported = map(sum, zip(*trips, strict=True))
    print(f"Called the right tool with the right argument: {called} of {len(NEED_A_TOOL)}")
    print(f"Then gave its result: {reported} of {called}")
    print(f"Answered directly when no tool was needed: {sum(direct)} of {len(NEED_NONE)}")
