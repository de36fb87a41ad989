"""Any causal model of transformers, run on a step's rows laid end to end, with our attention and our matrices."""


class CannotHonour(Exception):
    """The model does something that this path would get wrong. The message completes "does not support ..."."""


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
