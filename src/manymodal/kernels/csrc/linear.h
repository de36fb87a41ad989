// A linear layer with its norm, bias, activation and residual sum fused in.
#pragma once
#include "norm.h"
#include "tile.h"

namespace manymodal {
namespace {

// Tiles are made even in height, since a short last one would leave the multipliers idle.
constexpr int tile_start(int rows, int tile) { return tile * rows / ceil_div(rows, kTileRows); }

template <class Stored>
void pack_tile(const Linear& op, int rows, int tile, void* packed) {
  const int first = tile_start(rows, tile), height = tile_start(rows, tile + 1) - first;
  const int depth = ceil_div(op.inputs, kSide) * kSide;
  Left<Stored>* left = (Left<Stored>*)packed + (size_t)first * depth;
  for (int row = 0; row < height; row++) {
    const int source_row = op.source_rows ? op.source_rows[first + row] : first + row;
    const NormedRow source(op.source.data + source_row * op.source.stride, op.inputs, op.norm);
    for (int i = 0; i < depth; i += kLanes) store(left + (i / kSide * height + row) * kSide + i % kSide, source.at(i));
  }
}

ALWAYS_INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// Abramowitz and Stegun's formula 7.1.26 gives erfc to 1.5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec z = larger(x, -x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec tail = 0.5f * series * exp_of(-z * z);
  return x * (x < Vec{} ? tail : 1.0f - tail);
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

template <class Stored>
void multiply_panel(const Linear& op, int rows, int panel, const void* packed) {
  const int chunks = ceil_div(op.inputs, kSide), tiles = ceil_div(rows, kTileRows);
  const Stored* weight = (const Stored*)op.weight + (size_t)panel * chunks * 2 * kSquare;
  // Memory must stream while we multiply. A lone tile reads a little ahead of itself; several
  // share out the fetching of the next panel.
  const int panel_lines = chunks * 2 * kSquareLines<Stored>, lines = ceil_div(kSquareLines<Stored>, tiles);
  for (int tile = 0; tile < tiles; tile++) {
    const int first = tile_start(rows, tile), height = tile_start(rows, tile + 1) - first;
    const size_t ahead = tiles == 1 ? 64 : panel_lines + (size_t)tile * chunks * 2 * lines;
    const int wanted = ahead < 2 * (size_t)panel_lines || tiles == 1 ? lines : 0;
    const auto square_at = [=](int chunk, int half) {
      prefetch(weight, ahead + (chunk * 2 + half) * lines, wanted);
      return weight + (chunk * 2 + half) * kSquare;
    };
    alignas(64) float sums[kTileRows * kPanel];
    multiply_tile<Stored>(height, (const Left<Stored>*)packed + (size_t)first * chunks * kSide, chunks, square_at, sums);
    finish_tile(op, sums, first, height, panel);
  }
}

}  // namespace
}  // namespace manymodal
