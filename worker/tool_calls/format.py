"""How a model writes a reply: its thoughts, its answer and its calls, as texts with holes."""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property

import regex

from worker.tool_calls.text_stream import Pattern

NAME, ID, KEY = "\ue000", "\ue001", "\ue002"

_ALONE = f"{NAME}\n"  # a head that nothing but its line break marks
_WORD = r"[\w.:-]"
_ATOM = regex.compile(r'<[^<>\s"=]+>?|\[/?[A-Z_]+\]|[A-Za-z0-9_]+|\s|.', regex.DOTALL)
# Models often leave out the id that a template writes.
_ID = regex.compile(rf', *"\w+": *"{ID}"|"\w+": *"{ID}", *|\[\w+\]{ID}')


def atoms(piece: str) -> list[str]:
    """Tags, words and single characters. A piece is only ever cut between them."""
    return _ATOM.findall(piece)


def is_tag(atom: str) -> bool:
    return len(atom) > 1 and atom[0] in "<["


def shared_start(*pieces: str) -> str:
    columns = list(zip(*map(atoms, pieces), strict=False))
    count = next((i for i, column in enumerate(columns) if len({*column}) > 1), len(columns))
    return "".join(column[0] for column in columns[:count])


def shared_end(a: str, b: str) -> str:
    pairs = list(zip(atoms(a)[::-1], atoms(b)[::-1], strict=False))
    count = next((i for i, (x, y) in enumerate(pairs) if x != y), len(pairs))
    return "".join(x for x, _ in pairs[:count][::-1])


def expression(piece: str) -> str:
    """It takes any spacing within the piece, and none around it."""
    holes = {
        NAME: rf"(?P<name>{_WORD}{{1,128}})",
        ID: rf"{_WORD}{{0,64}}",
        KEY: r"""(?P<key>[^\s<>"=/][^\n<>"=]{0,127}?)""",
    }
    each = (
        "".join(holes.get(character) or regex.escape(character) for character in atom)
        for atom in atoms(piece)
        if not atom.isspace()
    )
    return r"\s*".join(each) + r"\n" * (piece == _ALONE)


@cache
def pattern(piece: str) -> Pattern:
    """With any space before it. A name ends where a name could not go on."""
    follows = rf"(?!{_WORD})" if piece.rstrip().endswith(NAME) and piece != _ALONE else ""
    return regex.compile(rf"\s*{expression(piece)}{follows}")


def spellings(*pieces: str) -> list[str]:
    return list(dict.fromkeys(one for piece in pieces for one in (piece, _ID.sub("", piece))))


def is_marked(head: str) -> bool:
    """Whether it can be told from other text. If not, it counts only at the start of a reply."""
    return atoms(head.lstrip() or "{")[0] not in ("{", "[", NAME, ID)


def json_type(value: object) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


@dataclass(frozen=True, eq=False)
class TaggedArgumentsFormat:
    """Arguments: `first` or `later`, a key, `to_value` for the value's type, the value, `close`.

    With `brackets` they form one literal, whose strings are in `quote`. Otherwise strings are bare.
    """

    first: str
    later: str
    to_value: dict[str, str]
    close: str = ""
    brackets: str = ""
    quote: str = ""
    guard: tuple[str, str] | None = None  # around a bare string that has markup, as CDATA is
    item: str = ""  # if lists and objects are nested tags, the key of each item of a list
    quotes_all: bool = False  # the template puts even numbers in quotes, so the model may too

    def before(self, kind: str) -> str:
        return self.to_value.get(kind) or self.to_value["number"]

    @property
    def escapes(self) -> bool:
        return self.quote in ('"', "'")

    def write(self, arguments: dict[str, object]) -> str:
        text = ""
        for key, value in arguments.items():
            bare = isinstance(value, str) and not self.escapes
            spelt = f"{self.quote}{value}{self.quote}" if bare else dumps(value)
            if self.item and not bare:
                spelt = self._nested(value)
            text += (self.later if text else self.first) + key + self.before(json_type(value))
            text += spelt + self.close.replace(KEY, key)
        return self.brackets[:1] + text + self.brackets[1:]

    def _nested(self, value: object) -> str:
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return "".join(self.write({self.item: item}) for item in value)
        return dumps(value)


@dataclass(frozen=True, eq=False)
class ToolCallFormat:
    """`head`, arguments, then any number of `next` and arguments, then `last`."""

    head: str
    next: str | None
    last: str
    pairs: TaggedArgumentsFormat | None = None  # else the arguments are JSON
    other_heads: tuple[str, ...] = ()  # such as that of a call after some text

    @cached_property
    def heads(self) -> list[str]:
        alone = shared_end(self.head, self.next or "").lstrip()  # without what opens a section
        later = [alone] * (NAME in alone and is_tag(atoms(alone)[0]))
        return spellings(self.head, *self.other_heads, *later)

    @property
    def tail(self) -> str:
        """What follows a call's arguments, whether or not it is the last."""
        return shared_start(self.next, self.last) if self.next else self.last

    @cached_property
    def around_object(self) -> tuple[str, str] | None:
        """What encloses the calls, if each is a JSON object that holds the name."""
        start = regex.search(rf'(\[\s*)?\{{[^{{}}]*"{NAME}"', self.head)
        if self.pairs or not start or NAME in self.head[: start.start()]:
            return None
        return self.head[: start.start()], regex.sub(r"^[^}]*\}\s*\]?", "", self.last)

    def write(self, calls: list[tuple[str, object]]) -> str:
        text = ""
        for number, (name, arguments) in enumerate(calls):
            head = (self.next or f"{self.last}\n{self.head}") if number else self.head
            text += head.replace(NAME, name).replace(ID, str(number))
            if self.pairs and isinstance(arguments, dict):
                text += self.pairs.write(arguments)
            else:
                text += dumps(arguments)
        return text + self.last.replace(ID, str(len(calls) - 1))

    @property
    def texts(self) -> list[str]:
        p = self.pairs
        inner = [p.first, p.later, p.close, p.quote, *p.to_value.values()] if p else []
        return [*self.heads, self.next or "", self.last, *inner]

    def describe(self) -> str:
        shape = "JSON between markers" if self.around_object else "a name and then JSON"
        if self.pairs:
            kinds = {"()": "Python calls", "{}": "a name and then a literal"}
            tagged = "nested tags" if self.pairs.item else "tagged keys and values"
            shape = kinds.get(self.pairs.brackets, tagged)
        elif self.around_object and not is_marked(self.head):
            shape = "bare JSON"
        return f"{shape}, as in {dumps(self.write([('f', {'x': 1})]).strip())}"


@dataclass(frozen=True)
class ReasoningFormat:
    open: str = "<think>"
    close: str = "</think>"
    known: bool = False  # the template has them, so the model is one that thinks

    def are_open(self, text: str) -> bool:
        return text.rfind(self.open.strip()) > text.rfind(self.close.strip())


HERMES = ToolCallFormat(
    f'<tool_call>\n{{"name": "{NAME}", "arguments": ',
    f'}}\n</tool_call>\n<tool_call>\n{{"name": "{NAME}", "arguments": ',
    "}\n</tool_call>",
)


@dataclass(frozen=True)
class ReplyFormat:
    calls: ToolCallFormat = HERMES  # plain text, so any model can be held to it
    thoughts: ReasoningFormat = field(default_factory=ReasoningFormat)
    answer_open: str = ""
    answer_close: str = ""
    learnt: bool = False  # whether `calls` is the model's own

    @cached_property
    def tags(self) -> frozenset[str]:
        """The tags that mark out thoughts, answers and calls."""
        texts = [self.thoughts.open, self.thoughts.close, self.answer_open, self.answer_close]
        texts += [*self.calls.texts, *HERMES.texts]
        return frozenset(atom for text in texts for atom in atoms(text) if is_tag(atom))

    def describe(self) -> tuple[str, str]:
        """Its calls and its reasoning, for people."""
        t, calls = self.thoughts, self.calls.describe()
        thoughts = f"between {dumps(t.open.strip())} and {dumps(t.close.strip())}"
        return (
            calls if self.learnt else f"none of its own, so {calls}",
            thoughts if t.known else "none",
        )


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
