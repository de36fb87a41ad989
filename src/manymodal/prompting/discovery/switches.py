"""Finds the variables with which a template turns reasoning on, off, up and down."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from manymodal.core.options import Effort
from manymodal.core.request import Chat
from manymodal.prompting.discovery.samples import ASKED, probe
from manymodal.prompting.rendering import Renderer

_EFFORTS = get_args(Effort)
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True)
class ReasoningSwitches:
    efforts: tuple[str, ...]  # those that the model knows
    says_thinking: bool  # rather than enable_thinking

    @classmethod
    def of(cls, renderer: Renderer) -> "ReasoningSwitches":
        def prompt(**variables: Any) -> str:
            return probe(renderer, Chat((ASKED,), template_variables=variables))

        taken = [effort for effort in _EFFORTS if prompt(reasoning_effort=effort)]
        # A template that checks nothing may print a level that its model has never seen.
        lines = "".join(line for line in renderer.source.splitlines() if "effort" in line)
        listed = [effort for effort in taken if re.search(rf"""['"]{effort}['"]""", lines)]
        known = listed if len(listed) > 1 else [effort for effort in taken if effort in (*listed, *_USUAL_EFFORTS)]
        return cls(tuple(known), prompt(thinking=True) != prompt(thinking=False))

    def translate(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Into this template's own names and levels."""
        own = dict(variables)
        if self.says_thinking and "enable_thinking" in own:
            own.setdefault("thinking", own["enable_thinking"])
        if (asked := own.get("reasoning_effort")) in _EFFORTS:
            del own["reasoning_effort"]
            # A request for some reasoning never becomes one for none.
            if levels := [effort for effort in self.efforts if effort != "none" or asked == "none"]:
                own["reasoning_effort"] = min(levels, key=lambda x: abs(_EFFORTS.index(x) - _EFFORTS.index(asked)))
        return own
