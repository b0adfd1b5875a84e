"""The generic runner does only what the start-up checks have shown that the model can do."""

from dataclasses import dataclass, field

from worker.model.hf_forward import PaddingStyle
from worker.rope_regime import RopeRegimes
from worker.runners.generic.cache_layout import CacheLayout


@dataclass(frozen=True)
class Capabilities:
    """These are the optimizations that a model's own code allows. `CapabilityProbe` finds them."""

    uses_cache: bool = True
    needs_cache_object: bool = False  # The first forward has to be given an empty cache.
    layout: CacheLayout | None = None  # This is set if the cache's axes are known.
    grows_in_place: bool = False  # The model can append to a cache that has spare room.
    padding: PaddingStyle | None = None  # This is set if sequences can share a forward.
    chunked_prefill: bool = False  # The model can take several tokens after a cache.
    reuses_prefixes: bool = False
    # A recurrent or sliding-window cache forgets positions, so it cannot be truncated later.
    needs_early_snapshot: bool = False
    # A long sequence, by this rule, runs alone and exactly as `generate` would run it.
    rope: RopeRegimes = field(default_factory=RopeRegimes)
