"""The fault that a decoder raises when it does not know where in the request its file came from."""


class Unusable(Exception):
    """Says why, in words that complete a sentence."""
