"""A constraint restricts which token may be sampled next."""

from worker.sampling.params import TokenMask


class Constraint:
    """A grammar is the usual constraint. This base class allows everything."""

    def allowed(self) -> TokenMask | None:
        """Return the tokens that may come next, or None for all. The next call reuses the mask."""
        return None

    def accepted_unmasked(self) -> TokenMask | None:
        """Return a mask if the next token must first be sampled from the unmasked logits.

        That token stands if it is in this mask. Otherwise it is resampled from the `allowed` ones.
        """
        return None

    def forced(self) -> list[int]:
        """Return the text that must come next, as the tokens that are likely to spell it."""
        return []

    def advance(self, token_id: int, was_resampled: bool = False) -> None:
        """Take the next token, which `was_resampled` if the unmasked sample was not accepted."""

    @property
    def holds_back_text(self) -> bool:
        """Return True if the last token's text must be held back. A resampled token discards it."""
        return False

    @property
    def complete(self) -> bool:
        """Return True if nothing can follow."""
        return False
