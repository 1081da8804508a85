"""Small templates written for these tests, each of which writes calls as one family does."""

_TURNS = """\
{% if tools %}<|im_start|>system
LISTING{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}THINK_START{{ m.reasoning_content }}THINK_END{% endif %}
{{- m.content }}
{%- for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def _template(call, member="", listing="", think=("<think>", "</think>")):
    members = f"{{% for k, v in f.arguments.items() %}}{member}{{% endfor %}}"
    source = _TURNS.replace("CALL", call.replace("MEMBERS", members)).replace("LISTING", listing)
    source = source.replace("THINK_START", think[0]).replace("THINK_END", think[1])
    bare = "{{ v if v is string else v | tojson }}"
    return source.replace("NAME", "{{ f.name }}").replace("BARE", bare)


_COMMA = "{{ '' if loop.last else ', ' }}"
_GEMMA_VALUE = """\
{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{ {%- for k in v | sort %}{{ k }}:{{ show(v[k]) }}
{{- '' if loop.last else ',' }}{% endfor %}}
{%- elif v is sequence %}[{% for each in v %}{{ show(each) }}{{ '' if loop.last else ',' }}
{%- endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

HARMONY = """\
{% if tools %}<|start|>developer<|message|>
{%- for t in tools %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}<|end|>
{%- endif %}
{% for m in messages %}
{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('One or the other') }}
{% elif m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|im_end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

#: By the name that the start-up gives the format.
TEMPLATES = {
    "qwen3_coder": _template(
        "<tool_call>\n<function=NAME>\nMEMBERS</function>\n</tool_call>",
        "<parameter={{ k }}>\nBARE\n</parameter>\n",
    ),
    "glm45": _template(
        "<tool_call>NAMEMEMBERS</tool_call>",
        "<arg_key>{{ k }}</arg_key><arg_value>BARE</arg_value>",
    ),
    "minicpm5": _template(
        '<function name="NAME">MEMBERS</function>',
        "<param name=\"{{ k }}\">{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}"
        "</param>",
    ),
    "gemma4": _GEMMA_VALUE
    + _template(
        "<|tool_call>call:NAME{{ show(f.arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "<channel|>"),
    ),
    "lfm2": _template(
        "{{ '<|tool_call_start|>[' if loop.first }}NAME(MEMBERS)"
        "{{ ']<|tool_call_end|>' if loop.last else ', ' }}",
        "{{ k }}={{ ([v] | string)[1:-1] }}" + _COMMA,
    ),
    "mistral": _template("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "openai": HARMONY,
}

#: These list the tools and render no call.
LISTING_TEMPLATES = {
    "hermes": _template("", listing='Call one as <tool_call>\n{"name": ...}\n</tool_call>: '),
    "granite": _template("", listing="Call them with <|tool_call|> and a JSON list: "),
    "lfm2": _template("", listing="List of tools: "),
}

#: Special tokens, in the tokenizer named `tagged`.
TAGS = (
    *("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|tool_call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
