"""Many LoRA adapters in one batch, against the plain backend, which takes one at a time."""

import pytest
import torch

from manymodal.backends.cuda import graphs
from manymodal.backends.cuda.kernels import packed_product
from manymodal.backends.cuda.matrices import MOST_PACKED_ROWS
from manymodal.backends.cuda.runtime import Chip
from manymodal.backends.ops import LowRank
from manymodal.backends.step import Segment, step_of
from manymodal.weights.weight import Weight
from tests.cuda.bare.test_quantized import fused
from tests.cuda.bare.twin import assert_close, gains, noise, twin
from tests.support.steps import in_a_layer

WIDTH, INNER, VOCABULARY = 20, 12, 30


def update(first, outputs, rank, inputs):
    return LowRank(first, noise(rank, inputs) / 8, noise(outputs, rank) / 2)


def check_matrix(backend, weight, activation, ids):
    """Their ranks differ, and so do their outputs, which may overlap. Adapter 7 leaves this matrix alone."""
    bias, inputs, outputs = noise(weight.outputs), weight.inputs, weight.outputs
    adapters = {
        1: [update(0, outputs, 16, inputs)],
        2: [update(3, 9, 1, inputs), update(outputs - 21, 21, 35, inputs), update(7, 30, 4, inputs)],
        70: [update(outputs // 2, outputs // 2, 8, inputs)],
    }
    matrices, x = [k.matrix(weight, bias, activation) for k in (backend, twin)], noise(len(ids), inputs)
    for matrix in matrices:
        for adapter, updates in adapters.items():
            matrix.set_adapter(adapter, updates)
    for backend.uses_triton in (True, False):
        assert_close(*(matrix.apply_adapted(x, torch.tensor(ids)) for matrix in matrices), backend.dtype)


def test_mixed_ranks_and_targets_come_before_the_activation(backend):
    check_matrix(backend, in_a_layer(noise(270, 300) / 16), "swiglu", [2, 0, 70, 7, 500] + [1] * 18 + [2])


@pytest.mark.parametrize("ids", [[2, 0, 1], [70] + [0] * MOST_PACKED_ROWS], ids=["split", "widened"])
def test_over_quantized_weights(bfloat16, monkeypatch, ids):
    monkeypatch.setattr(packed_product, "chip_of", lambda device: Chip(132, 99 << 10))
    check_matrix(bfloat16, fused(300, ("Q4_K", 30), ("GPTQ, reordered", 12)), "none", ids)


def test_more_adapters_than_programs(float32):
    weight, updates = in_a_layer(noise(8, 8)), {adapter: [update(0, 8, 2, 8)] for adapter in range(1, 21)}
    matrices, x = [k.matrix(weight) for k in (float32, twin)], noise(20, 8)
    for matrix in matrices:
        for adapter in updates:
            matrix.set_adapter(adapter, updates[adapter])
    assert_close(*(matrix.apply_adapted(x, torch.arange(20, 0, -1)) for matrix in matrices), torch.float32)


class Twins:
    """A decoder with no attention on both backends, whose last matrices see only the logit rows."""

    SHAPES = {"up": (2 * INNER, WIDTH), "down": (WIDTH, INNER), "head": (VOCABULARY, WIDTH)}  # noqa: RUF012

    def __init__(self, backend):
        weights = {name: noise(*shape) / 4 for name, shape in self.SHAPES.items()}
        norm, self.matrices, self.programs = gains(WIDTH), [], []
        for k in (backend, twin):
            up, down = k.matrix(in_a_layer(weights["up"]), None, "swiglu"), k.matrix(in_a_layer(weights["down"]))
            head = k.matrix(Weight.of(weights["head"]), role="head")
            self.matrices.append({"up": up, "down": down, "head": head})
            self.programs.append(program := k.program(8))
            program.embed("x", head)
            program.linear("x", "inner", up, norm=norm)
            program.linear("inner", "x", down, accumulate=True)
            program.keep_logit_rows("x")
            program.linear("x", "logits", head)

    def set_adapter(self, adapter, **ranks):
        for name, (outputs, inputs) in self.SHAPES.items():
            updates = [update(0, outputs, ranks[name], inputs)] if name in ranks else []
            for matrices in self.matrices:
                matrices[name].set_adapter(adapter, updates)

    def compare(self, *adapters):
        """Each sequence has two rows."""
        rows = range(2 * len(adapters))
        step = step_of([Segment(0, 2, {}, adapter=adapter) for adapter in adapters], tokens=rows, logit_rows=rows[::-2])
        assert_close(*(program.run({}, step) for program in self.programs), torch.float32)


@pytest.fixture
def captured(float32, monkeypatch):
    monkeypatch.setattr(graphs, "_BUCKETS", (8,))
    twins = Twins(float32)
    assert float32.capture(twins.programs[0], 8, 16)
    return twins


def test_adapters_come_and_go_while_graphs_exist(float32, captured):
    captured.set_adapter(1, up=4)
    captured.compare(1, 0, 1)
    captured.set_adapter(2, up=20, down=3, head=5)  # a larger rank, and further matrices
    captured.compare(2, 1, 0)
    captured.compare(0, 2, 2, 1, 2)  # too many rows for a graph
    captured.set_adapter(2)
    captured.set_adapter(1, down=2)
    captured.set_adapter(99, head=2)
    captured.compare(1, 2, 99, 0)
    float32.uses_triton = False
    captured.set_adapter(2, up=2)
    captured.compare(1, 2, 99, 0)


def test_steps_replay_graphs_and_only_those_with_adapters_launch_for_them(captured, emulated):
    def replayed(*adapters):
        emulated.reset()
        captured.compare(*adapters)
        copy, graph, *_ = emulated.launches
        assert (copy.name, graph.name) == ("copy", "graph")
        return graph.arguments

    base = replayed(0)
    captured.set_adapter(1, up=4, down=4)
    captured.compare(1)
    adapted = replayed(1, 0)
    captured.set_adapter(1)
    captured.set_adapter(2, up=16)
    assert replayed(2, 2, 0) is adapted and len(adapted) == len(base) + 4
    assert replayed(0, 0) is base


def test_a_graph_for_adapters_that_replays_nothing_is_done_without(captured, monkeypatch, caplog):
    captured.set_adapter(1, up=4)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    for _ in range(2):
        captured.compare(1, 0)
    assert caplog.text.count("WITHOUT GRAPHS") == 1
