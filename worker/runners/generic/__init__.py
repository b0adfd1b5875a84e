"""Any causal model, through its own forward."""
