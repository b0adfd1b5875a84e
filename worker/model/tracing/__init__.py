"""This package finds a model's decoder spec by tracing the model's own code, and then verifies it.

The fused runner may serve a model only if this succeeds. No model family is known by name. A step
that fails raises `UnsupportedError` with the reason, and the generic runner serves the model.
structure.py runs the steps in this order:

1. Build the model's class again with fake weights (tracing_model.py, fake_weights.py). Each matmul
   records its input and returns noise, so a trace (trace.py) shows the code between the matrices.
   Equivalent layers and MoE blocks are examined only once (equivalence.py, moe_skipping.py).
2. Trace one short prompt (driver.py) under the taint analysis of `worker.model.dataflow`, and
   propose the norms, attention and feed-forward parts that explain the trace (readers/).
3. Require that the proposal uses every parameter (coverage.py).
4. Run the reference implementation of the spec on the same fake weights (reference_tracer.py), and
   require that each matrix gets the same input on both sides (verification.py, trials.py). Large
   values show soft caps and clips. A long synthetic KV cache (synthetic_cache.py) shows windows.
5. Require that the spec explains each length that the code tests for, and that the code does the
   same arithmetic in 16 bits (code_profile.py).
6. Extend the result to the layers that were left out (expansion.py), and put the real model's
   weights in place of the fake ones (binding.py).
"""
