"""`tokenwell ray`."""
