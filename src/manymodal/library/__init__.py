"""Models in your own process, with no server. docs/clients.md describes it."""
