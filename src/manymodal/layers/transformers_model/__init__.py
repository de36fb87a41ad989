"""Any causal model of transformers, run on a step's rows laid end to end, with our attention and our matrices."""


class CannotHonour(Exception):
    """The model does something that this path would get wrong. The message completes "does not support ..."."""
