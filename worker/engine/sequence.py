"""One sequence's tokens, and how much of them the cache holds."""

from dataclasses import dataclass, field

from worker.sampling.metadata import TokenParams


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    request: int = 0  # sequences of one request share its part of the batch
    prompt_length: int | None = None  # None if no token was generated
    scored: int | None = None  # leading positions whose logits were seen, while all are wanted
    salt: bytes = b""
    adapter: int = 0
    computed: int = 0
    reused: int | None = None  # tokens found in the cache when first admitted
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    awaited: bool = False  # others wait to reuse its prompt
    long: int = 0  # which rotary frequencies its keys have; 0 for those of the original context
    dials: TokenParams = field(default_factory=TokenParams)  # of its next draw, as far as is known
