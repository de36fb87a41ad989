// A linear layer with its norm, bias, activation and residual sum fused in.
#pragma once
#include "norm.h"
#include "tile.h"

namespace manymodal {
namespace {

constexpr int kLeadBytes = 768;

// Tiles are made even in height, since a short last one would leave the multipliers idle.
constexpr int tile_start(int rows, int tile) { return (int64_t)tile * rows / ceil_div(rows, kTileRows); }

template <class Stored>
struct PackedPanel {
  size_t per_panel, per_stream;  // in weights
  const Stored* start;
  const float* scales;

  PackedPanel(const Linear& op, size_t panel)
      : per_panel((size_t)ceil_div(op.inputs, kStreams * kSide) * kSquare),
        per_stream(op.panels * per_panel),
        start((const Stored*)op.weight + panel * per_panel),
        scales((const float*)((const Stored*)op.weight + 2 * kStreams * per_stream) +
               (kIsInt8<Stored> ? panel * ceil_div(op.inputs, kScaledSteps) * kPanel : 0)) {}
  ALWAYS_INLINE const Stored* square(unsigned chunk, int half) const {
    return start + (half * kStreams + chunk % kStreams) * per_stream + chunk / kStreams * kSquare;
  }
};

// A packed tile is [chunk][height][16]. For int8 weights it is in int16, followed by scales as [step / 128][height].
template <class Stored>
struct PackedTile {
  int first, height;
  Left<Stored>* left;
  float* scales;

  PackedTile(const Linear& op, int rows, int tile, const void* packed)
      : first(tile_start(rows, tile)), height(tile_start(rows, tile + 1) - first) {
    const size_t depth = ceil_div(op.inputs, kSide) * kSide;
    left = (Left<Stored>*)packed + first * depth * (kIsInt8<Stored> ? 2 : 1);
    scales = (float*)(left + height * depth);
  }
  Left<Stored>* at(int row, int step) const { return left + (step / kSide * height + row) * kSide + step % kSide; }
};

template <class Stored>
void pack_rows(const Linear& op, int rows, int index, void* packed) {
  const PackedTile<Stored> tile(op, rows, index, packed);
  const int depth = ceil_div(op.inputs, kSide) * kSide;
  for (int row = 0; row < tile.height; row++) {
    const int source_row = op.source_rows ? op.source_rows[tile.first + row] : tile.first + row;
    const NormedRow source(op.source.data + source_row * op.source.stride, op.inputs, op.norm);
    if constexpr (kIsInt8<Stored>) {
      for (int start = 0; start < depth; start += kScaledSteps) {
        const int count = smaller(kScaledSteps, depth - start) / kLanes;
        Vec run[kScaledSteps / kLanes];
        for (int v = 0; v < count; v++) run[v] = source.at(start + v * kLanes);
        const float scale = tile.scales[start / kScaledSteps * tile.height + row] = int16_scale(run, count);
        for (int v = 0; v < count; v++) store_rounded(tile.at(row, start + v * kLanes), run[v] * (1 / scale));
      }
    } else {
      for (int step = 0; step < depth; step += kLanes) store(tile.at(row, step), source.at(step));
    }
  }
}

template <class Stored>
void pack_tile(const Linear& op, int rows, int tile, void* packed) {
  (op.int8 ? pack_rows<int8_t> : pack_rows<Stored>)(op, rows, tile, packed);
}

ALWAYS_INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// Abramowitz and Stegun's formula 7.1.26 gives erfc to 1.5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec tail = 0.5f * series * exp_of(-z * z);
  return x * (x < Vec{} ? tail : 1.0f - tail);
}

ALWAYS_INLINE void prefetch_targets(const Linear& op, int first, int height, int panel) {
  const int width = op.activation == Activation::swiglu ? kSide : kPanel;
  for (int row = first; row < first + height; row++)
    for (int column = 0; column < width; column += kSide)
      __builtin_prefetch(op.target.data + row * op.target.stride + panel * width + column, 1);
}

ALWAYS_INLINE void finish_tile(const Linear& op, const float* sums, int first, int height, int panel) {
  const bool gated = op.activation == Activation::swiglu;
  const int start = panel * (gated ? kSide : kPanel), width = smaller(gated ? kSide : kPanel, op.outputs - start);
  for (int row = 0; row < height; row++) {
    float* target = op.target.data + (first + row) * op.target.stride + start;
    const auto biased = [&](int column) {
      const Vec sum = load(sums + (column / kSide * height + row) * kSide + column % kSide);
      return op.bias ? sum + load(op.bias + panel * kPanel + column) : sum;
    };
    for (int column = 0; column < width; column += kLanes) {
      Vec y = biased(column);
      if (gated) y = y * sigmoid(y) * biased(column + kSide);
      else if (op.activation == Activation::gelu) y = gelu(y);
      else if (op.activation == Activation::gelu_tanh) y = gelu_tanh(y);
      else if (op.activation == Activation::quick_gelu) y = y * sigmoid(1.702f * y);
      if (op.accumulate) y += load_some(target + column, width - column, 0);
      store_some(target + column, width - column, y);
    }
  }
}

// Integer sums are exact. Each run of steps is scaled into `sums` before it could overflow.
template <class Locate>
ALWAYS_INLINE void multiply_scaled(const PackedTile<int8_t>& tile, int chunks, Locate square_at, const float* scales,
                                   float* sums) {
  constexpr int kRun = kScaledSteps / kSide;
  for (int start = 0; start < chunks; start += kRun, scales += kPanel) {
    Ints exact[kTileRows * 2 * kSideVecs];
    const auto in_run = [=](int chunk, int half) { return square_at(start + chunk, half); };
    multiply_tile<int8_t, kLeadBytes>(tile.height, tile.at(0, start * kSide), smaller(kRun, chunks - start), in_run, exact);
    for (int row = 0; row < tile.height; row++) UNROLL for (int v = 0; v < 2 * kSideVecs; v++) {
      const int index = (v / kSideVecs * tile.height + row) * kSideVecs + v % kSideVecs;
      const Vec scale = load(scales + v * kLanes) * tile.scales[start / kRun * tile.height + row];
      const Vec before = start ? load(sums + index * kLanes) : Vec{};
      store(sums + index * kLanes, multiply_add(__builtin_convertvector(exact[index], Vec), scale, before));
    }
  }
}

template <class Stored>
void multiply_tiles(const Linear& op, int rows, int panel, Range tiles, const void* packed) {
  const int chunks = ceil_div(op.inputs, kSide), count = tiles.end - tiles.begin;
  const PackedPanel<Stored> weights(op, panel);
  // Memory must stream while we multiply, so several tiles share out the fetching of the next panel.
  const int share = ceil_div(kSquareLines<Stored>, count);
  for (int turn = 0; turn < count; turn++) {
    const PackedTile<Stored> tile(op, rows, tiles.begin + turn, packed);
    const int lines = count > 1 && turn * share < kSquareLines<Stored> ? share : 0;
    const size_t lead = weights.per_panel * sizeof(Stored) + turn * share * 64;
    const auto square_at = [=](unsigned chunk, int half) {
      const Stored* square = weights.square(chunk, half);
      prefetch(square, lead, lines);
      return square;
    };
    prefetch_targets(op, tile.first, tile.height, panel);
    alignas(64) float sums[kTileRows * kPanel];
    if constexpr (kIsInt8<Stored>) multiply_scaled(tile, chunks, square_at, weights.scales, sums);
    else multiply_tile<Stored, kLeadBytes>(tile.height, tile.left, chunks, square_at, sums);
    finish_tile(op, sums, tile.first, tile.height, panel);
  }
}

template <class Stored>
void multiply_panel(const Linear& op, int rows, int panel, Range tiles, const void* packed) {
  (op.int8 ? multiply_tiles<int8_t> : multiply_tiles<Stored>)(op, rows, panel, tiles, packed);
}

}  // namespace
}  // namespace manymodal
