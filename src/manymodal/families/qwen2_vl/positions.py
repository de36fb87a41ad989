"""M-RoPE's positions: a time, a row and a column for each token."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from manymodal.core.prompt import MediaSpan, Position, Prompt

Grid = tuple[Sequence[int], int, int]  # each span's time, counted from the first, and their rows and columns of tokens


def by_part(prompt: Prompt) -> Iterator[list[MediaSpan]]:
    """A video's spans follow one another directly, while markers stand between parts."""
    run: list[MediaSpan] = []
    for span in prompt.media:
        if run and run[-1].end != span.start:
            yield run
            run = []
        run.append(span)
    if run:
        yield run


def positions_in(prompt: Prompt, grid_of: Callable[[list[MediaSpan]], Grid]) -> list[Position]:
    positions: list[Position] = []
    counter = 0

    def count_text_up_to(end: int) -> None:
        nonlocal counter
        start, counter = counter, counter + end - len(positions)
        positions.extend((p, p, p) for p in range(start, counter))

    for spans in by_part(prompt):
        count_text_up_to(spans[0].start)
        times, rows, columns = grid_of(spans)
        axes = [counter + time for time in times], range(counter, counter + rows), range(counter, counter + columns)
        positions.extend(itertools.product(*axes))
        counter += max(times[-1] + 1, rows, columns)
    count_text_up_to(len(prompt.token_ids))
    return positions
