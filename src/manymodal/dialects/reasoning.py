"""How much a model may think, from each dialect's way of saying it."""

from collections.abc import Mapping
from typing import Any

from manymodal.core.options import Effort
from manymodal.dialects.body import Fields

_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


class ReasoningOptions(Fields):
    effort: Effort | None = None


def reasoning_controls(
    effort: Effort | None, budget: int | None, variables: Mapping[str, Any]
) -> tuple[int | None, dict[str, Any]]:
    """The budget and the template's variables. A budget of 0 does for a template that has no switch."""
    if variables.get("enable_thinking") is False:
        budget = 0
    elif budget is None:
        budget = _BUDGETS.get(effort or "")
    asked: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if effort or budget is not None:
        asked["enable_thinking"] = budget != 0
    return budget, asked | dict(variables)
