"""From a conversation to a prompt: templates, tools, placeholders and truncation."""
