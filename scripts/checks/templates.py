"""Checks tool calls against a folder of published chat templates, such as llama.cpp's.

    python -m scripts.checks.templates llama.cpp/models/templates --reference PYTHON

For each template it prints the formats that are found, and checks that:
- the grammar allows a call as the template itself writes it, and the reader gives it back;
- the prompt for a round trip equals that of Transformers, which PYTHON must have.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from despina.errors import RequestError, SetupError
from despina.settings import DecoderSettings
from despina.text import TextModel
from despina.text.patterns import one_of
from tests.support.text import Reply, prepare, prompt_text
from tests.support.tiny_tokenizer import EOS_ID, byte_level_tokenizer, write_tokenizer

ARGUMENTS = {
    "code": "if a < b:\n    print(\"é\", 'x', d['k'])",
    "flag": True,
    "lines": [1, 20],
    "number": "12",
    "options": {"mode": "a b", "rate": 0.5},
}
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object"}
_PROPERTIES = {k: {"type": _TYPES[type(v)], "description": k} for k, v in ARGUMENTS.items()}
_PROPERTIES["lines"]["items"] = {"type": "integer"}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["number"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "edit", "description": "Edits.", "parameters": _PARAMETERS},
    }
]
_CALL = {
    "id": "abc123XYZ",
    "type": "function",
    "function": {"name": "edit", "arguments": ARGUMENTS},
}
ROUND_TRIP = [
    {"role": "user", "content": "Mend it."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "abc123XYZ", "name": "edit", "content": "Done."},
]

_REFERENCE = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template
for line in sys.stdin:
    try:
        text = render_jinja_template(**json.loads(line), add_generation_prompt=True)[0][0]
    except Exception:
        text = None
    print(json.dumps(text), flush=True)
"""


def load(source):
    """With a made-up tokenizer, in which each `<|tag|>` of the template is a special token."""
    tags = sorted(
        set(re.findall(r'<\|?[\w"]+\|>|<\|\w+>', source)) - {"<|im_start|>", "<|im_end|>"}
    )
    tokenizer = byte_level_tokenizer(phrases=[tag for tag in tags if tag != "<|endoftext|>"])
    for token in tokenizer["added_tokens"]:
        token["special"] = True
    with TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), tokenizer, source)
        return TextModel.load(Path(folder), DecoderSettings(), [EOS_ID])


def check_call(model):
    """Plays a model that thinks if it can, writes the template's call, and ends when it may."""
    prompt = prepare(model, ROUND_TRIP[:1], tools=TOOLS)
    written = prompt_text(model, ROUND_TRIP[:2], tools=TOOLS, add_generation_prompt=False)
    written = written[: written.rindex("if a < b") + 400].rpartition("Mend it.")[2]
    triggers = one_of(model.traits.tool_format.openings)
    if not (trigger := re.search(triggers, written)):
        return "the call is missing from the prompt"
    text, thought = written[trigger.start() :], ""
    if thinking := prompt.thinking:
        text, thought = f"{thinking.start * (not thinking.is_open)}hm{thinking.end}{text}", "hm"
    # A model does not write the ids that Mistral's older templates put after the arguments.
    text = text.replace(', "id": "abc123XYZ"', "")

    token_ids = model.tokenizer.encode_inner(text)
    constraint, reader, reply = prompt.new_constraint(), prompt.new_reader(), Reply()
    for count, token_id in enumerate([*token_ids, EOS_ID]):
        logits = np.zeros(model.tokenizer.vocab_size, np.float32)
        constraint(logits, token_ids[:count])
        if reply.calls and logits[EOS_ID] == 0:
            break
        if logits[token_id] != 0:
            return f"the grammar stops after {model.tokenizer.decode(token_ids[:count], False)!r}"
        reply.add(reader.push(token_id))
    calls = [(name, json.loads(arguments)) for name, arguments in reply.calls]
    is_right = (calls, reply.text, reply.reasoning) == ([("edit", ARGUMENTS)], "", thought)
    return None if is_right else f"it is read as {reply}"


def check_prompt(model, source, reference):
    messages = list(ROUND_TRIP)
    if not model.traits.shows_calls:
        # The model cards of such templates say to put the call in the message's text.
        call = model.traits.tool_format.write([("edit", ARGUMENTS)])
        messages[1] = {"role": "assistant", "content": call}
    request = {"conversations": [messages], "tools": TOOLS, "chat_template": source}
    print(json.dumps(request | model.tokenizer.named_tokens), file=reference.stdin, flush=True)
    if (expected := json.loads(reference.stdout.readline())) is None:
        return "Transformers cannot render it"
    return None if prompt_text(model, ROUND_TRIP, tools=TOOLS) == expected else "the prompt differs"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference", default=sys.executable, help="A Python with Transformers.")
    arguments = parser.parse_args()
    counts = {"ok": 0, "fallback": 0, "unusable": 0, "FAILED": 0}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([arguments.reference, "-c", _REFERENCE], **pipes) as reference:
        for path in sorted(arguments.folder.glob("*.jinja")):
            source = path.read_text()
            try:
                model = load(source)
                prepare(model, ROUND_TRIP[:1], tools=TOOLS)
            except (RequestError, SetupError) as error:
                verdict, note = "unusable", str(error)[:120]
            else:
                verdict, note = "fallback", model.describe_formats()
                if model.traits.knows_tools:
                    fault = check_call(model) or check_prompt(model, source, reference)
                    verdict, note = ("FAILED", f"{note}: {fault}") if fault else ("ok", note)
            counts[verdict] += 1
            print(f"{verdict:9} {path.stem}: {note}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return 1 if counts["FAILED"] or not counts["ok"] else 0


if __name__ == "__main__":
    sys.exit(main())
