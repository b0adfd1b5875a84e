"""Readers propose a decoder spec that explains one detailed trace.

A reader tries candidates for one part on the recorded input, and keeps the one that gives the
recorded output. A wrong proposal is harmless, because verification has the last word.

- decoder.py reads the embeddings and the lm_head, and layer.py reads each layer's residual wiring.
- mixer.py reads the part of a layer that mixes tokens. It calls attention.py, latent.py or
  recurrent.py. head_layouts.py and positions.py list the candidates for attention.
- feed_forward.py reads an MLP (mlp.py) or a mixture of experts, and norm.py reads a norm.
- per_layer.py reads per-layer embeddings.
- config_values.py offers the config's numbers as candidates, and scales.py fits multipliers.
"""
