"""These pydantic models describe what a client may ask for, in any protocol."""
