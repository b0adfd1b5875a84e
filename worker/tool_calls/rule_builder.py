"""`RuleBuilder` collects the rules of a grammar in llguidance's Lark dialect.

An expression is the right-hand side of a rule. In one, `"text"` is a literal, `/text/` is a regex,
and `<[7]>` is the special token with id 7. A name in capitals is a terminal, which the lexer
matches as one lexeme.
"""

import re
from dataclasses import dataclass

from worker.errors import RequestError
from worker.tool_calls.format import dumps
from worker.tool_calls.markup import ID

EMPTY = '""'
OPTIONAL_SPACE = r"/\s{1,4}/?"  # It is bounded, so that a model cannot loop on whitespace.
_ANY_TEXT = "/(?s:.*)/"
_CALL_ID = "/[A-Za-z0-9_-]{1,24}/"
# A grammar can be far larger than its schemas, since a shared definition is repeated at each use.
_MAX_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Savepoint:
    """A savepoint records how much a builder held, so that later rules can be discarded."""

    rule_count: int
    character_count: int


class RuleBuilder:
    """This turns markup into expressions, and keeps the named rules that they refer to."""

    def __init__(self, special_token_ids: dict[str, int]) -> None:
        self._special_token_ids = special_token_ids
        self._rules: list[str] = []
        self._character_count = 0
        longest_first = sorted(special_token_ids, key=len, reverse=True)
        choices = "|".join([ID, *map(re.escape, longest_first)])
        self._id_or_special_token = re.compile(f"({choices})")

    def source(self) -> str:
        """Return the text of all the rules."""
        return "".join(self._rules)

    def add_rule(self, expression: str, *, lazy: bool = False) -> str:
        """Add a rule, and return its name. A `lazy` rule ends at its first possible match."""
        name = f"part_{len(self._rules)}"
        self._add(f"{name}[lazy]" if lazy else name, expression)
        return name

    def add_choice(self, expressions: list[str]) -> str:
        """Add a rule that matches any one of the expressions, and return its name."""
        return self.add_rule(" | ".join(expressions))

    def savepoint(self) -> Savepoint:
        return Savepoint(len(self._rules), self._character_count)

    def roll_back(self, savepoint: Savepoint) -> None:
        del self._rules[savepoint.rule_count :]
        self._character_count = savepoint.character_count

    def exact(self, markup: str) -> str:
        """Return an expression for exactly this markup, with any call id in place of ID."""
        expressions = []
        for segment in self._id_or_special_token.split(markup):
            if not segment:
                continue
            if segment in self._special_token_ids:
                expressions.append(f"<[{self._special_token_ids[segment]}]>")
            elif segment == ID:
                expressions.append(_CALL_ID)
            else:
                expressions.append(dumps(segment))
        return " ".join(expressions) or EMPTY

    def loose(self, markup: str) -> str:
        """Return an expression for markup whose leading whitespace is left to the model."""
        expression = self.exact(markup.lstrip())
        if markup[:1].isspace():
            return f"{OPTIONAL_SPACE} {expression}"
        return expression

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Return an expression for what the regex `text` matches, and then the markup `end`."""
        # No regex matches a special token, so the text stops there by itself. Plain text at the
        # start of `end` needs a lazy rule to stop it.
        plain_start, *from_special_token = self._id_or_special_token.split(end, maxsplit=1)
        if not plain_start.strip() and text == _ANY_TEXT:
            return f"{text} {self.exact(end.lstrip())}"
        terminal = self._add_terminal(text)
        if not plain_start:
            return f"{terminal} {self.exact(end)}"
        marker = plain_start.rstrip() or plain_start
        through_marker = self.add_rule(f"{terminal} {self.exact(marker)}", lazy=True)
        after_marker = plain_start[len(marker) :] + "".join(from_special_token)
        return f"{through_marker} {self.exact(after_marker)}"

    def _add_terminal(self, expression: str) -> str:
        name = f"PART_{len(self._rules)}"
        self._add(name, expression)
        return name

    def _add(self, left_side: str, expression: str) -> None:
        self._character_count += len(expression)
        if self._character_count > _MAX_CHARACTERS:
            raise RequestError("they are too large to enforce in this model's format", "tools")
        self._rules.append(f"{left_side}: {expression}\n")
