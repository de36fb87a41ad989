// A linear layer with its norm, bias, activation and residual sum fused in.
#pragma once
#include "block_product.h"
#include "low_rank.h"

namespace manymodal {
namespace {

constexpr int kRunBytes = 16 << 10;

ALWAYS_INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// Abramowitz and Stegun's formula 7.1.26 gives erfc to 1.5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec tail = 0.5f * series * exp_of(-z * z);
  return x * (x < Vec{} ? tail : 1.0f - tail);
}

ALWAYS_INLINE void prefetch_targets(const Linear& op, int first, int height, int panel) {
  const int width = is_gated(op.activation) ? kSide : kPanel;
  for (int row = first; row < first + height; row++)
    for (int column = 0; column < width; column += kSide)
      __builtin_prefetch(op.target.data + row * op.target.stride + panel * width + column, 1);
}

// In place. Each loop is short and has no branch, so that the long chains of several vectors overlap.
inline void activate(Activation activation, float* sums, int each_half) {
  const auto map = [=](int count, auto change) {
    _Pragma("GCC unroll 4") for (int i = 0; i < count; i += kLanes) store(sums + i, change(load(sums + i), sums + i + each_half));
  };
  switch (activation) {
    case Activation::none: return;
    case Activation::swiglu: return map(each_half, [](Vec y, const float* up) { return silu(y) * load(up); });
    case Activation::geglu: return map(each_half, [](Vec y, const float* up) { return gelu_tanh(y) * load(up); });
    case Activation::geglu_erf: return map(each_half, [](Vec y, const float* up) { return gelu(y) * load(up); });
    case Activation::gelu: return map(2 * each_half, [](Vec y, const float*) { return gelu(y); });
    case Activation::gelu_tanh: return map(2 * each_half, [](Vec y, const float*) { return gelu_tanh(y); });
    case Activation::quick_gelu: return map(2 * each_half, [](Vec y, const float*) { return y * sigmoid(1.702f * y); });
  }
}

template <class Float>
void finish_tile(const Linear& op, float* sums, int first, int height, int panel) {
  if (op.adapted.adapters) add_up<Float>(op, sums, first, height, panel);
  const auto place = [=](int row, int column) { return sums + (column / kSide * height + row) * kSide + column % kSide; };
  if (const float* bias = op.bias)
    for (int row = 0; row < height; row++) UNROLL for (int column = 0; column < kPanel; column += kLanes)
      store(place(row, column), load(place(row, column)) + load(bias + panel * kPanel + column));
  activate(op.activation, sums, height * kSide);
  const int most = is_gated(op.activation) ? kSide : kPanel, width = smaller(most, op.outputs - panel * most);
  const Rows targets{op.target.data + first * op.target.stride + panel * most, op.target.stride};
  const bool accumulate = op.accumulate;
  for (int row = 0; row < height; row++) UNROLL for (int column = 0; column < kPanel; column += kLanes) {
    if (column >= width) break;
    float* target = targets.data + row * targets.stride + column;
    const Vec y = load(place(row, column));
    store_some(target, width - column, accumulate ? y + load_some(target, width - column, 0) : y);
  }
}

// Memory must stream while we multiply, so tiles that pass the same squares share out the fetching of later ones.
template <class Stored>
ALWAYS_INLINE auto fetching_squares(const PackedPanel<Stored>& weights, int first_chunk, size_t ahead, int turn, int turns) {
  const int share = ceil_div(kSquareLines<Stored>, turns);
  const int lines = turns > 1 && turn * share < kSquareLines<Stored> ? share : 0;
  ahead += turn * share * 64;
  return [=, &weights](unsigned chunk, int half) {
    const Stored* square = weights.square(first_chunk + chunk, half);
    prefetch(square, ahead, lines);
    return square;
  };
}

// The chunks in a run. Integer sums are exact, and are scaled into floats before they could overflow.
template <class Stored>
constexpr int kRun = kIsInteger<Stored> || kIsFp8<Stored> ? kScaledSteps / kSide : kRunBytes / (2 * kSquare * sizeof(Stored));

template <class Stored, class Locate>
ALWAYS_INLINE void add_run(const PackedTile<Stored>& tile, const PackedPanel<Stored>& weights, int start, int chunks,
                           Locate square_at, float* sums) {
  const float* scales = weights.scales + kHasRunScales<Stored> * start / kRun<Stored> * kPanel;
  if constexpr (kIsFp8<Stored>) {
    const auto add = [=](int place, int, int column, Vec run) {
      store(sums + place, multiply_add(run, load(scales + column) * kFp8Factor, load(sums + place)));
    };
    multiply_tile<Stored, kLeadBytes>(tile.height, tile.at(0, start * kSide), {chunks * kSide}, square_at, add);
  } else if constexpr (kIsInteger<Stored>) {
    const float* row_scales = tile.scales + start / kRun<Stored> * tile.height;
    const auto add = [=](int place, int row, int column, Ints exact) {
      const Vec scale = kHasRunScales<Stored> ? load(scales + column) * row_scales[row] : splat(row_scales[row]);
      store(sums + place, multiply_add(__builtin_convertvector(exact, Vec), scale, load(sums + place)));
    };
    multiply_tile<Stored, kLeadBytes>(tile.height, tile.at(0, start * kSide), {chunks * kSide}, square_at, add);
  } else {
    multiply_tile<Stored, kLeadBytes>(tile.height, tile.at(0, start * kSide), {chunks * kSide}, square_at, Into{sums}, sums);
  }
}

// An int16 output has one scale for all its runs.
ALWAYS_INLINE void scale_outputs(float* sums, int height, const float* scales) {
  UNROLL for (int column = 0; column < kPanel; column += kLanes) {
    const Vec scale = load(scales + column);
    float* place = sums + column / kSide * height * kSide + column % kSide;
    for (int row = 0; row < height; row++, place += kSide) store(place, load(place) * scale);
  }
}

// A few tiles pass a run of steps together, while its weights are in the nearest cache.
template <class Float, class Stored>
void multiply_in_runs(const Linear& op, int rows, int panel, Range tiles, const void* packed) {
  constexpr int kToNextRun = kRun<Stored> / kStreams * kSquare * sizeof(Stored);
  const PackedPanel<Stored> weights(op, panel);
  const int chunks = ceil_div(op.inputs, kSide);
  if (kIsInt16<Stored>) __builtin_prefetch(weights.scales), __builtin_prefetch(weights.scales + kSide);
  for (int begin = tiles.begin; begin < tiles.end; begin += kTilesTogether) {
    const int count = smaller(kTilesTogether, tiles.end - begin);
    const int run = count == 1 && !kIsInteger<Stored> && !kIsFp8<Stored> ? chunks : kRun<Stored>;
    PackedTile<Stored> group[kTilesTogether];
    alignas(64) float sums[kTilesTogether][kTileRows * kPanel];
    for (int turn = 0; turn < count; turn++) {
      const auto& tile = group[turn] = PackedTile<Stored>(op, rows, begin + turn, packed);
      prefetch_targets(op, tile.first, tile.height, panel);
      for (int i = 0; i < tile.height * kPanel; i += kLanes) store(sums[turn] + i, Vec{});
    }
    for (int start = 0; start < chunks; start += run)
      for (int turn = 0; turn < count; turn++) {
        const auto& tile = group[turn];
        // The runs share out the rows, since a burst of requests would stall the product.
        if (op.adapted.adapters) prefetch_up<Float>(op, {tile.first + start / run, tile.first + tile.height}, ceil_div(chunks, run), panel);
        add_run(tile, weights, start, smaller(run, chunks - start), fetching_squares(weights, start, kToNextRun, turn, count), sums[turn]);
      }
    for (int turn = 0; turn < count; turn++) {
      if (kIsInt16<Stored>) scale_outputs(sums[turn], group[turn].height, weights.scales);
      finish_tile<Float>(op, sums[turn], group[turn].first, group[turn].height, panel);
    }
  }
}

template <class Float>
void multiply_in_blocks(const Linear& op, int rows, int panel, Range tiles, const void* packed) {
  constexpr int kMostRows = 96;  // their sums stay in the nearest cache
  for (int first = tile_start(rows, tiles.begin), end = tile_start(rows, tiles.end), height; first < end; first += height) {
    height = ceil_div(end - first, ceil_div(end - first, kMostRows));
    alignas(64) float sums[kMostRows * kPanel];
    for (int i = 0; i < height * kPanel; i += kLanes) store(sums + i, Vec{});
    prefetch_targets(op, first, height, panel);
    if (op.adapted.adapters) prefetch_up<Float>(op, {first, first + height}, 1, panel);
    as_coded(op.blocks, [&](auto kind) {
      const auto multiply = height == 1 ? multiply_blocks<decltype(kind), true> : multiply_blocks<decltype(kind), false>;
      multiply(op, panel, (const RowChunk*)packed + first, rows, height, sums);
    });
    finish_tile<Float>(op, sums, first, height, panel);
  }
}

template <class Stored>
void pack_tile(const Linear& op, int rows, int tile, void* packed) {
  if (op.format == Format::blocks) return pack_block_rows(op, rows, tile, packed);
  as_stored<Stored>(op, [&](auto type) { pack_rows<decltype(type)>(op, rows, tile, packed); });
}

template <class Stored>
void multiply_panel(const Linear& op, int rows, int panel, Range tiles, const void* packed) {
  if (op.format == Format::blocks) return multiply_in_blocks<Stored>(op, rows, panel, tiles, packed);
  as_stored<Stored>(op, [&](auto type) { multiply_in_runs<Stored, decltype(type)>(op, rows, panel, tiles, packed); });
}

template <class Float>
void prefetch_panel(const Linear& op, int panel) {
  if (op.format == Format::blocks) {
    const BlockPanel weights(op, panel);
    for (int square = 0; square < 2 * ceil_div(op.inputs, kBlockSteps); square++)
      for (int line = 0; line < op.blocks.bits; line++) prefetch_line(weights.square(square / 2, square % 2) + line * kLineBytes);
    return;
  }
  as_stored<Float>(op, [&](auto type) {
    const PackedPanel<decltype(type)> weights(op, panel);
    for (int chunk = 0; chunk < ceil_div(op.inputs, kSide); chunk++)
      for (int half = 0; half < 2; half++) prefetch(weights.square(chunk, half), 0, kSquareLines<decltype(type)>);
  });
}

}  // namespace
}  // namespace manymodal
