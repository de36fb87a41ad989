"""From generated tokens to events: text, stop strings, reasoning, calls and boxes."""
