"""What the model of the shared `scripted_server` says, by cue. See `scripted.py`."""

# A grammar spells forced text its own way, so each piece ends where it leaves a choice.
_WEATHER_CALL = [
    *("<tool_call>", '\n{"name": "weather",', ' "arguments": {"city": "Os', 'lo"}}\n'),
    "</tool_call>",
]
_CLOCK_CALL = ["<tool_call>", '\n{"name": "clock",', ' "arguments": {}}\n', "</tool_call>"]


def tool_call(name, *arguments):
    return ["<tool_call>", f'\n{{"name": "{name}",', *arguments, "</tool_call>"]


SCRIPTS = {
    "/hello": "Hello there.",
    "/forever": ["tick", " tock", ...],
    "/flood": ["wave " * 12, "surf " * 12, ...],
    "/count": [" 5 ", "6", " 7 8", " 9"],
    "/emoji": ["A ", b"\xf0\x9f", b"\x99\x82", "!"],
    "/separators": "one\u2028two\x85three",
    "/escapes": "\x1b[2Jwiped\x07\r\x9b1m\u202eup",
    "/blanks": [" ", "\n", "\t", ...],
    "/code": ["one", "\n  ", "  two", "\n\n", "    three\n", "four"],
    "/ponder": "<think>Let me see.</think>It is four.",
    "/weather": _WEATHER_CALL,
    "/patch": tool_call("patch", ' "arguments": {"input": "+ \\', '"é\\"', '\\n"}}\n'),
    "/shell": tool_call("shell", ' "arguments": {"commands": ["ls"]}}\n'),
    "/exec": tool_call("local_shell", ' "arguments": {"command": ["ls"]}}\n'),
    "/apply": tool_call(
        "apply_patch", ' "arguments": {"type": "create_file", "path": "a", "diff": "+b"}}\n'
    ),
    "/search": tool_call("tool_search", ' "arguments": {"query": "sky"}}\n'),
    "/look": tool_call("computer", ' "arguments": {"actions": [{"type": "screenshot"}]}}\n'),
    "/both": ["Checking.", *_WEATHER_CALL, *_CLOCK_CALL],
}
