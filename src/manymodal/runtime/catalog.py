"""The models behind one port."""

from collections.abc import Iterator, Sequence

from manymodal.core.errors import InvalidRequest, ModelNotFound
from manymodal.runtime.served import ServedModel


class Catalog:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = {model.name: model for model in models}
        self.default = models[0]

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def find(self, name: str | None) -> ServedModel:
        """The name may be left out where there is nothing to choose."""
        if name in self._models:
            return self._models[name]
        served = ", ".join(self._models)
        if name:
            raise ModelNotFound(f"The model '{name[:200]}' is not served here. These are: {served}.", "model")
        if len(self._models) > 1:
            raise InvalidRequest(f"'model' is required. Choose one of: {served}.", "model")
        return self.default

    def close(self) -> None:
        for model in self:
            model.engine.close()
