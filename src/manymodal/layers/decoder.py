"""The model that runs as one program, whatever parts a family built it from."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from manymodal.backends.cache import Window
from manymodal.backends.ops import Backend, Matrix, Norm
from manymodal.backends.step import Step
from manymodal.layers.model import Model
from manymodal.layers.moe import MixtureOfExperts
from manymodal.layers.residual import HIDDEN, Layer


class Decoder(Model):
    def __init__(
        self,
        backend: Backend,
        *,
        embedding: Matrix,
        embedding_scale: float = 1.0,
        layers: Sequence[Layer],
        final_norm: Norm,
        head: Matrix,
        deepstack_layers: int = 0,
    ) -> None:
        """After each of the first `deepstack_layers`, media's rows get a further part of their embeddings."""
        super().__init__(backend, [layer.attention.cache_spec for layer in layers])
        self.embedding, self.layers, self.head = embedding, layers, head
        self._embedding_scale, self._final_norm = embedding_scale, final_norm
        self._deepstack_layers = deepstack_layers
        self.has_experts = any(isinstance(layer.mlp, MixtureOfExperts) for layer in layers)

    def allocate(self, max_rows: int, blocks: Mapping[Window | None, int], states: int = 1) -> None:
        self._program = program = self.backend.program(max_rows)
        program.embed(HIDDEN, self.embedding, self._embedding_scale)
        for number, (layer, cache) in enumerate(zip(self.layers, self._new_caches(blocks, states), strict=True), 1):
            layer.attention.add_to(program, cache)
            if is_deepstack := number <= self._deepstack_layers:
                layer.mlp.add_to(program)
                program.add_media(HIDDEN, number)
            if layer is self.layers[-1]:  # no other token depends on the rest, so most of a prompt skips it
                program.keep_logit_rows(HIDDEN)
            if not is_deepstack:
                layer.mlp.add_to(program)
        program.linear(HIDDEN, "logits", self.head, norm=self._final_norm)

    def capture(self, max_rows: int, context_length: int) -> bool:
        return self.backend.capture(self._program, max_rows, context_length)

    def forward(self, step: Step) -> Tensor:
        return self._program.run({}, step)
