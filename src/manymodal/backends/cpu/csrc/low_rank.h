// LoRA's two products. The down one runs while a linear layer's rows are packed, and the up one adds to a panel's sums.
// Both sum a row's values in one order, whichever rows are beside it.
#pragma once
#include "operands.h"

namespace manymodal {
namespace {

// `x` has the rows, `depth` apart. Each gets kRanksTogether values in `low`.
template <int Height, class Stored>
ALWAYS_INLINE void multiply_down(const Stored* factors, const float* x, int depth, float* const* low, int first_rank) {
  constexpr int kLead = 2048;
  Vec sums[Height][kRanksTogether] = {};
  for (int start = 0; start < depth; start += kPanel, factors += kRanksTogether * kPanel) {
    prefetch(factors, kLead, kRanksTogether * kPanel * sizeof(Stored) / 64);
    UNROLL for (int half = 0; half < 2; half++) UNROLL for (int i = 0; i < kSide; i += kLanes) {
      Vec inputs[Height];
      UNROLL for (int row = 0; row < Height; row++) inputs[row] = load(x + row * depth + start + half * kSide + i);
      UNROLL for (int rank = 0; rank < kRanksTogether; rank++) {
        const Vec factor = load_step(factors + rank * kPanel, half, i);
        UNROLL for (int row = 0; row < Height; row++) sums[row][rank] = multiply_add_in_order(inputs[row], factor, sums[row][rank]);
      }
    }
  }
  UNROLL for (int row = 0; row < Height; row++) UNROLL for (int rank = 0; rank < kRanksTogether; rank++)
    low[row][first_rank + rank] = sum_of(sums[row][rank]);
}

template <class Stored>
void project_down(const Linear& op, const Adapter& adapter, const int* rows, int count, Range ranks, float* scratch) {
  const int depth = ceil_div(op.inputs, kPanel) * kPanel;
  float* low[kAdapterRows];
  for (int row = 0; row < count; row++) {
    const NormedRow source = source_row(op, rows[row]);
    for (int i = 0; i < depth; i += kLanes) store(scratch + row * depth + i, i < op.inputs ? source.at(i) : Vec{});
    low[row] = op.adapted.low.data + rows[row] * op.adapted.low.stride;
  }
  for (int rank = ranks.begin; rank < ranks.end; rank += kRanksTogether) {
    const Stored* factors = (const Stored*)adapter.down + (size_t)rank * depth;
    int row = 0;
    for (; row + 2 <= count; row += 2) multiply_down<2>(factors, scratch + row * depth, depth, low + row, rank);
    if (row < count) multiply_down<1>(factors, scratch + row * depth, depth, low + row, rank);
  }
}

// Calls use(update, factors, half) for each of an adapter's updates to a half of the panel.
template <class Stored, class Use>
ALWAYS_INLINE void for_updates_to(const Linear& op, const Adapter& adapter, int panel, Use use) {
  const bool gated = is_gated(op.activation);
  const int sides[2] = {gated ? panel : 2 * panel, gated ? op.panels + panel : 2 * panel + 1};
  for (const LowRank* update = adapter.updates; update < adapter.updates + adapter.update_count; update++)
    UNROLL for (int half = 0; half < 2; half++)
      if (update->sides.begin <= sides[half] && sides[half] < update->sides.end)
        use(*update, (const Stored*)update->up + (size_t)(sides[half] - update->sides.begin) * update->rank * kSide, half);
}

// Asks for the up factors of every `every`th row, but not again for a run of rows with one adapter.
template <class Stored>
void prefetch_up(const Linear& op, Range rows, int every, int panel) {
  const Adapter* const* adapters = op.adapted.adapters;
  for (int row = rows.begin; row < rows.end; row += every) {
    if (!adapters[row] || (row && adapters[row] == adapters[row - 1])) continue;
    for_updates_to<Stored>(op, *adapters[row], panel, [](const LowRank& update, const Stored* factors, int) {
      for (int i = 0; i < update.rank * kSide; i += 64 / sizeof(Stored)) prefetch_line(factors + i);
    });
  }
}

// `sums` is [half][height][16].
template <class Stored>
void add_up(const Linear& op, float* sums, int first, int height, int panel) {
  for (int row = 0; row < height; row++) {
    const Adapter* adapter = op.adapted.adapters[first + row];
    if (!adapter) continue;
    const float* low = op.adapted.low.data + (first + row) * op.adapted.low.stride;
    for_updates_to<Stored>(op, *adapter, panel, [=](const LowRank& update, const Stored* factors, int half) {
      Vec parts[2][kSideVecs] = {};
      for (int rank = 0; rank < update.rank; rank += kRanksTogether)
        UNROLL for (int step = 0; step < kRanksTogether; step++) {
          const Vec value = splat(low[update.first_rank + rank + step]);
          UNROLL for (int v = 0; v < kSideVecs; v++)
            parts[step % 2][v] = multiply_add(value, load_step(factors + rank * kSide, step, v * kLanes), parts[step % 2][v]);
        }
      float* place = sums + (half * height + row) * kSide;
      UNROLL for (int v = 0; v < kSideVecs; v++) store(place + v * kLanes, load(place + v * kLanes) + (parts[0][v] + parts[1][v]));
    });
  }
}

}  // namespace
}  // namespace manymodal
