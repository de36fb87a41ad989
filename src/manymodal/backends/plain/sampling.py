"""Picks tokens in PyTorch: a row at a time, which defines what is right, or a batch at once, which suits a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manymodal.backends.ops import NO_TOKEN, Draw


def sample_row(logits: Tensor, draw: Draw) -> int:
    highest = logits.max()
    if not highest.isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - highest) / draw.temperature).exp()
    if 0 < draw.top_k < len(weights):
        weights = weights * (weights >= weights.topk(draw.top_k).values[-1])
    floor = max(draw.min_p, torch.finfo(torch.float32).tiny)
    if draw.top_p < 1:
        # All that lies below this bound weighs less than 1 - top_p together, so it needs no sorting.
        total = float(weights.sum())
        ranked = weights[weights >= (1 - draw.top_p) * total / len(weights) / 2].sort(descending=True).values
        last = int((ranked.cumsum(0) < draw.top_p * total).sum())
        floor = max(floor, float(ranked[min(last, len(ranked) - 1)]))
    kept = (weights >= floor).nonzero()[:, 0]
    running = weights[kept].cpu().double().cumsum(0)
    return int(kept[int((running[:-1] <= draw.uniform * running[-1]).sum())])


def sample_batch(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    highest, tokens = logits.max(-1)
    if any(draw.temperature for draw in draws):
        settings = torch.tensor(draws, dtype=torch.float64).to(logits.device, non_blocking=True)
        tokens = torch.where(settings[:, 0] == 0, tokens, _draw(logits - highest[:, None], settings, draws))
    return torch.where(highest.isfinite(), tokens, NO_TOKEN).tolist()


def _draw(logits: Tensor, settings: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row of `settings` is a Draw. Every filter comes down to a floor on the weights."""
    temperature, top_k, top_p, min_p, uniform = settings.split(1, dim=1)
    weights, last = (logits / temperature.float()).exp().nan_to_num(0), logits.shape[1] - 1
    floor = min_p.float().clamp(min=torch.finfo(torch.float32).tiny)
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        ranked = weights.sort(descending=True).values
        kth = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        running = (ranked * (ranked >= kth)).cumsum(1)
        enough = (running < top_p * running[:, -1:]).sum(1, keepdim=True).clamp(max=last)
        floor = floor.maximum(kth).maximum(ranked.gather(1, enough) * (top_p < 1))
    kept = weights >= floor
    running = (weights * kept).cumsum(1, dtype=torch.float64)
    # A parallel sum is not quite monotonic, so the token must itself be one that was kept.
    return (kept & (running > uniform * running[:, -1:])).byte().argmax(1)
