"""Finding which parts a model is made of, by watching its own code run, and proving it.

twin.py builds the model again without weights, and stepping.py runs it. reading.py, with
attention.py, feed_forward.py and norms.py, proposes parts that explain one forward. proof.py runs
those parts beside it, and audit.py accounts for what no trial reaches. finding.py has the order.
"""
