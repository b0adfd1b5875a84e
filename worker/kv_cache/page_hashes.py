"""Prefix caching names each page by a hash of all the tokens and images up to its end."""

from worker.kv_cache.page_pool import PAGE_SIZE, hash_page
from worker.sequence import Sequence


def full_page_hash(sequence: Sequence, index: int) -> bytes:
    """Return the hash of one of a sequence's full pages."""
    hashes = sequence.page_hashes
    while len(hashes) <= index:
        hashes.append(prefix_hash(sequence, (len(hashes) + 1) * PAGE_SIZE))
    return hashes[index]


def prefix_hash(sequence: Sequence, length: int) -> bytes:
    """Return the hash of a sequence's first `length` tokens, which may end within a page."""
    index = (length - 1) // PAGE_SIZE
    if index == 0:
        parent_hash = sequence.info.cache_salt + sequence.rope_regime.to_bytes(4)
    else:
        parent_hash = full_page_hash(sequence, index - 1)
    for image in sequence.info.images:
        if index * PAGE_SIZE <= image.start < length:
            parent_hash += image.features.digest
    return hash_page(parent_hash, sequence.tokens[index * PAGE_SIZE : length])


def share_prefix(first: Sequence, second: Sequence, length: int) -> bool:
    """Return True if the KV cache of one sequence's first `length` tokens serves the other."""
    if min(len(first.tokens), len(second.tokens)) < length:
        return False
    # Comparing one token rules out most pairs without any hashing.
    if first.tokens[length - 1] != second.tokens[length - 1]:
        return False
    return prefix_hash(first, length) == prefix_hash(second, length)
