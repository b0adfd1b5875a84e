"""From token events to what a client reads: lines, reasoning and tool calls."""
