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
    const NormedRow source(op.source.data + (first + row) * op.source.stride, op.inputs, op.norm);
    for (int i = 0; i < depth; i += kLanes) store(left + (i / kSide * height + row) * kSide + i % kSide, source.at(i));
  }
}

ALWAYS_INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

ALWAYS_INLINE void finish_tile(const Linear& op, const float* sums, int first, int height, int panel) {
  const bool gated = op.activation == Activation::swiglu;
  const int width = gated ? kSide : kPanel;
  for (int row = 0; row < height; row++) {
    float* target = op.target.data + (first + row) * op.target.stride + panel * width;
    const auto biased = [&](int column) {
      const Vec sum = load(sums + (column / kSide * height + row) * kSide + column % kSide);
      return op.bias ? sum + load(op.bias + panel * kPanel + column) : sum;
    };
    for (int column = 0; column < width; column += kLanes) {
      Vec y = biased(column);
      if (gated) y = y * sigmoid(y) * biased(column + kSide);
      if (op.activation == Activation::gelu_tanh) y = gelu_tanh(y);
      store(target + column, op.accumulate ? y + load(target + column) : y);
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
