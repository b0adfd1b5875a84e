"""These functions compare and match markup: the fixed text that surrounds the parts of a reply.

Markup is a string such as `<function=NAME>`, in which a placeholder stands for text that varies.
"""

from functools import cache

import regex

from worker.tool_calls.text_stream import Pattern

# The placeholders are private-use characters, which no template writes.
NAME = "\ue000"  # This stands for a function's name.
ID = "\ue001"  # This stands for a call's id or index.
KEY = "\ue002"  # This stands for an argument's key.

_NAME_ON_ITS_OWN_LINE = f"{NAME}\n"  # Only the line break marks this header, so it is required.
_NAME_CHARACTER = r"[\w.:-]"
_PLACEHOLDER_REGEXES = {
    NAME: rf"(?P<name>{_NAME_CHARACTER}{{1,128}})",
    ID: rf"{_NAME_CHARACTER}{{0,64}}",
    # A key cannot start with a slash, so a closing tag is never taken for one.
    KEY: r"""(?P<key>[^\s<>"=/][^\n<>"=]{0,127}?)""",
}
_ATOM = regex.compile(
    r"""
      <[^<>\s"=]+>?     # <tool_call>, or the <function of <function=f>
    | \[/?[A-Z_]+\]     # [TOOL_CALLS]
    | [A-Za-z0-9_]+     # a word
    | .                 # any other character
    """,
    regex.DOTALL | regex.VERBOSE,
)
_ID_FIELD = regex.compile(
    rf"""
      ,[ ]*"\w+":[ ]*"{ID}"     # , "id": "ID"
    | "\w+":[ ]*"{ID}",[ ]*     # "id": "ID",
    | \[\w+\]{ID}               # [CALL_ID]ID
    """,
    regex.VERBOSE,
)


def split_atoms(markup: str) -> list[str]:
    """Split markup into atoms: tags, words and single characters. An atom is never cut."""
    return _ATOM.findall(markup)


def is_tag(atom: str) -> bool:
    return len(atom) > 1 and atom[0] in "<["


def starts_with_tag(markup: str) -> bool:
    """Return True if the first atom after any whitespace is a tag."""
    atoms = split_atoms(markup.lstrip())
    return bool(atoms) and is_tag(atoms[0])


def is_distinctive(header: str) -> bool:
    """Return True if a call's header can be told from prose and from a JSON answer.

    Any other header starts a call only at the start of a reply.
    """
    atoms = split_atoms(header.lstrip())
    return bool(atoms) and atoms[0] not in ("{", "[", NAME, ID)


def common_prefix(*texts: str) -> str:
    """Return the longest run of whole atoms that all the texts start with."""
    shared = []
    for atoms in zip(*map(split_atoms, texts), strict=False):
        if len(set(atoms)) > 1:
            break
        shared.append(atoms[0])
    return "".join(shared)


def common_suffix(first: str, second: str) -> str:
    """Return the longest run of whole atoms that both texts end with."""
    shared = []
    backwards = zip(reversed(split_atoms(first)), reversed(split_atoms(second)), strict=False)
    for first_atom, second_atom in backwards:
        if first_atom != second_atom:
            break
        shared.append(first_atom)
    return "".join(reversed(shared))


def with_optional_ids(*markups: str) -> list[str]:
    """Return each markup with and without its id field, which models often leave out."""
    variants = []
    for markup in markups:
        variants.append(markup)
        variants.append(_ID_FIELD.sub("", markup))
    return list(dict.fromkeys(variants))


def markup_regex(markup: str) -> str:
    """Return a regex for the markup that allows any whitespace between atoms, and none around.

    It captures NAME as the group `name`, and KEY as the group `key`.
    """
    atom_regexes = [_atom_regex(atom) for atom in split_atoms(markup) if not atom.isspace()]
    source = r"\s*".join(atom_regexes)
    if markup == _NAME_ON_ITS_OWN_LINE:
        source += r"\n"
    return source


@cache
def markup_pattern(markup: str) -> Pattern:
    """Return a compiled pattern for the markup and any whitespace before it."""
    source = rf"\s*{markup_regex(markup)}"
    if markup.rstrip().endswith(NAME) and markup != _NAME_ON_ITS_OWN_LINE:
        source += f"(?!{_NAME_CHARACTER})"  # A name ends only where it could not go on.
    return regex.compile(source)


def _atom_regex(atom: str) -> str:
    source = ""
    for character in atom:
        source += _PLACEHOLDER_REGEXES.get(character) or regex.escape(character)
    return source
