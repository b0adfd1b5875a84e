"""This module has a small chat template for each way in which models write a tool call.

Every template ends a turn with SmolLM2's <|im_end|>.
"""


def _chat_template(
    calls,
    answer="{{ m.content }}",
    reasoning_tags=("<think>", "</think>"),
    generation_prompt="",
    preamble="",
):
    """Return a ChatML template with the given Jinja for a reply's parts. `m` is the message."""
    return (
        preamble + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.thinking %}}"
        f"{reasoning_tags[0]}{{{{ m.thinking }}}}{reasoning_tags[1]}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "{% endif %}<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{generation_prompt}{{% endif %}}"
    )


def _for_each_call(call, separator=""):
    """Return a Jinja loop over a message's calls. `c` is the call, and `f` is its function."""
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def _for_each_argument(argument, separator=""):
    """Return a Jinja loop over a call's arguments. `k` is the name, and `v` is the value."""
    return (
        "{% for k, v in f.arguments.items() %}"
        f"{argument}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


_UNCLOSED_CALL_OBJECT = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}"""
_BARE_VALUE = "{{ v if v is string else v | tojson }}"
_QUOTED_VALUE = "{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}"
# <repo_name>, <file_sep> and <gh_stars> are control tokens of SmolLM2's tokenizer.
CALL_TEMPLATES = {
    "markers": _chat_template(
        _for_each_call(f"<call>\n{_UNCLOSED_CALL_OBJECT}}}\n</call>", "\n\n")
    ),
    "list with ids": _chat_template(
        "<repo_name>["
        + _for_each_call(_UNCLOSED_CALL_OBJECT + ', "id": "{{ c.id }}"}', ", ")
        + "]",
        preamble="{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
        "{{ raise_exception('An id has nine characters') }}{% endfor %}",
    ),
    "bare": _chat_template(
        "{% if m.tool_calls[1] %}{{ raise_exception('One call') }}{% endif %}"
        + _for_each_call(_UNCLOSED_CALL_OBJECT + "}")
    ),
    "name, then JSON": _chat_template(
        "<calls>"
        + _for_each_call("{{ '<call>' + f.name + '<gh_stars>' + f.arguments }}</call>")
        + "</calls>",
        reasoning_tags=("<repo_name>", "<file_sep>\n\n"),
    ),
    "name in the id": _chat_template(
        _for_each_call("<call>{{ c.id }}<with>{{ f.arguments | tojson }}</call>")
    ),
    "tags": _chat_template(
        _for_each_call(
            "<call>{{ f.name }}\n"
            + _for_each_argument("<k>{{ k }}</k>\n<v>" + _BARE_VALUE + "</v>\n")
            + "</call>"
        ),
        generation_prompt="<think>",
    ),
    "tags on lines": _chat_template(
        _for_each_call(
            "<fn={{ f.name }}>\n"
            + _for_each_argument("<arg={{ k }}>\n{{ v }}\n</arg>\n")
            + "</fn>",
            "\n\n",
        )
    ),
    "typed control tags": _chat_template(
        _for_each_call(
            "<repo_name>{{ f.name }}<with>"
            + _for_each_argument(
                '<arg n="{{ k }}" s="{{ v is string }}">' + _BARE_VALUE + "<file_sep>"
            )
            + "<gh_stars>"
        )
    ),
    "python": _chat_template(
        "<py>["
        + _for_each_call(
            "{{ f.name }}(" + _for_each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
            ", ",
        )
        + "]</py>"
    ),
    "own quotes": _chat_template(
        _for_each_call(
            "<call>{{ f.name }}{{ '{' }}"
            + _for_each_argument("{{ k }}:" + _QUOTED_VALUE, ",")
            + "}</call>"
        )
    ),
    "channels": _chat_template(
        _for_each_call(
            "to=fn.{{ f.name }}<ch>work<gh_stars>{{ f.arguments | tojson }}", "<file_sep><go>"
        ),
        answer="<ch>{{ 'aside' if m.tool_calls else 'final' }}<gh_stars>{{ m.content }}"
        "{{ '<file_sep><go>' if m.tool_calls }}",
        reasoning_tags=("<ch>mind<gh_stars>", "<file_sep><go>"),
    ),
}


_NESTED_TAGS_MACRO = (
    "{% macro nest(v) %}{% if v is mapping %}"
    "{% for k, x in v.items() %}<gh_stars><{{ k }}>{{ nest(x) }}<gh_stars></{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}"
    "{% for x in v %}<gh_stars><li>{{ nest(x) }}<gh_stars></li>{% endfor %}"
    "{% else %}" + _BARE_VALUE + "{% endif %}{% endmacro %}"
)


def _python_calls_template(value):
    """Return a template that writes calls as `[f(k=v)]`, with the given Jinja for each value."""
    arguments = _for_each_argument("{{ k }}=" + value, ", ")
    return _chat_template("[" + _for_each_call("{{ f.name }}(" + arguments + ")", ", ") + "]")


# These lose a value's type, so not everything that they write can be read back.
LOSSY_CALL_TEMPLATES = {
    "nested tags": _chat_template(
        "<calls>"
        + _for_each_call(
            '<gh_stars><run name="{{ f.name }}">{{ nest(f.arguments) }}<gh_stars></run>'
        )
        + "</calls>",
        preamble=_NESTED_TAGS_MACRO,
    ),
    "python, all quoted": _python_calls_template('"{{ v }}"'),
    "python, none quoted": _python_calls_template("{{ v }}"),
}
