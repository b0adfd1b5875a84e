"""A small chat template for each way of writing a call. The end of a turn is SmolLM2's."""


def _template(calls, answer="{{ m.content }}", thought=("<think>", "</think>"), prompt="", top=""):
    return (
        top + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.thinking %}}{thought[0]}{{{{ m.thinking }}}}{thought[1]}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "{% endif %}<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


def _pairs(pair, between=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        f"{pair}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


_OBJECT = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}"""
_BARE = "{{ v if v is string else v | tojson }}"
_QUOTED = "{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}"
# <repo_name>, <file_sep> and <gh_stars> are control tokens of SmolLM2's tokenizer.
SHAPES = {
    "markers": _template(_each(f"<call>\n{_OBJECT}}}\n</call>", "\n\n")),
    "list with ids": _template(
        "<repo_name>[" + _each(_OBJECT + ', "id": "{{ c.id }}"}', ", ") + "]",
        top="{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
        "{{ raise_exception('An id has nine characters') }}{% endfor %}",
    ),
    "bare": _template(
        "{% if m.tool_calls[1] %}{{ raise_exception('One call') }}{% endif %}"
        + _each(_OBJECT + "}")
    ),
    "name, then JSON": _template(
        "<calls>"
        + _each("{{ '<call>' + f.name + '<gh_stars>' + f.arguments }}</call>")
        + "</calls>",
        thought=("<repo_name>", "<file_sep>\n\n"),
    ),
    "name in the id": _template(_each("<call>{{ c.id }}<with>{{ f.arguments | tojson }}</call>")),
    "tags": _template(
        _each(
            "<call>{{ f.name }}\n" + _pairs("<k>{{ k }}</k>\n<v>" + _BARE + "</v>\n") + "</call>"
        ),
        prompt="<think>",
    ),
    "tags on lines": _template(
        _each("<fn={{ f.name }}>\n" + _pairs("<arg={{ k }}>\n{{ v }}\n</arg>\n") + "</fn>", "\n\n")
    ),
    "typed control tags": _template(
        _each(
            "<repo_name>{{ f.name }}<with>"
            + _pairs('<arg n="{{ k }}" s="{{ v is string }}">' + _BARE + "<file_sep>")
            + "<gh_stars>"
        )
    ),
    "python": _template(
        "<py>["
        + _each("{{ f.name }}(" + _pairs("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ")
        + "]</py>"
    ),
    "own quotes": _template(
        _each("<call>{{ f.name }}{{ '{' }}" + _pairs("{{ k }}:" + _QUOTED, ",") + "}</call>")
    ),
    "channels": _template(
        _each("to=fn.{{ f.name }}<ch>work<gh_stars>{{ f.arguments | tojson }}", "<file_sep><go>"),
        answer="<ch>{{ 'aside' if m.tool_calls else 'final' }}<gh_stars>{{ m.content }}"
        "{{ '<file_sep><go>' if m.tool_calls }}",
        thought=("<ch>mind<gh_stars>", "<file_sep><go>"),
    ),
}


_NEST = (
    "{% macro nest(v) %}{% if v is mapping %}"
    "{% for k, x in v.items() %}<gh_stars><{{ k }}>{{ nest(x) }}<gh_stars></{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}"
    "{% for x in v %}<gh_stars><li>{{ nest(x) }}<gh_stars></li>{% endfor %}"
    "{% else %}" + _BARE + "{% endif %}{% endmacro %}"
)


def _python(value):
    arguments = _pairs("{{ k }}=" + value, ", ")
    return _template("[" + _each("{{ f.name }}(" + arguments + ")", ", ") + "]")


# These lose a value's type, so not everything that they write can be read back.
LOSSY_SHAPES = {
    "nested tags": _template(
        "<calls>"
        + _each('<gh_stars><run name="{{ f.name }}">{{ nest(f.arguments) }}<gh_stars></run>')
        + "</calls>",
        top=_NEST,
    ),
    "python, all quoted": _python('"{{ v }}"'),
    "python, none quoted": _python("{{ v }}"),
}
