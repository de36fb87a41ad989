"""Routing and the mixture of experts."""

import torch
from torch import Tensor

from manymodal.backends.ops import Routing
from manymodal.backends.plain.matrices import PlainStack, places_by_expert


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, the shared ones last."""
    routed = logits[:, : routing.experts]
    scores = routed.sigmoid() if routing.sigmoid else routed.softmax(-1)
    choice_scores = scores if routing.bias is None else scores + routing.bias.to(scores)
    if routing.groups > 1:
        grouped = choice_scores.unflatten(1, (routing.groups, -1))
        ratings = grouped.topk(1 if routing.bias is None else 2).values.sum(-1)
        losers = torch.ones_like(ratings, dtype=torch.bool).scatter(1, ratings.topk(routing.chosen_groups).indices, 0)
        choice_scores = grouped.masked_fill(losers[..., None], -torch.inf).flatten(1)
    experts = choice_scores.topk(routing.chosen).indices
    weights = scores.gather(1, experts)
    weights = weights * routing.scale / (weights.sum(-1, keepdim=True) + 1e-20 if routing.normalise else 1)
    shared = torch.arange(routing.shared, device=logits.device).expand(len(logits), -1) + routing.experts
    gate = logits[:, routing.experts :].sigmoid() if routing.gated_shared else logits.new_ones(1, 1)
    return torch.cat([experts, shared], dim=1), torch.cat([weights, gate.expand_as(shared)], dim=1)


def mix_experts(x: Tensor, logits: Tensor, routing: Routing, up: PlainStack, down: PlainStack) -> Tensor:
    total, (experts, weights) = torch.zeros_like(x), _route(logits, routing)
    for expert, places in places_by_expert(experts, len(up.matrices)):
        rows = places // experts.shape[1]
        y = down.matrices[expert].apply(up.matrices[expert].apply(x[rows]))
        total.index_add_(0, rows, y * weights.flatten()[places, None])
    return total
