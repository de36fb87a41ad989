"""The page at /. It is a client like any other: all that it shows comes through the public routes."""
