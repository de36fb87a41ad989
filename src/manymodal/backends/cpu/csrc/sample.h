// Temperature, top-k, top-p and min-p without a sort: each filter is a threshold on the weights.
#pragma once
#include "simd.h"

namespace manymodal {
namespace {

// The count, or the total, of the weights that are at least `floor`.
template <bool Count>
float measure(const float* weights, int size, float floor) {
  Vec sums[4] = {};
  for (int i = 0; i < size; i += 4 * kLanes) UNROLL for (int v = 0; v < 4; v++) {
    const Vec weight = load(weights + i + v * kLanes);
    sums[v] += weight >= splat(floor) ? (Count ? splat(1) : weight) : Vec{};
  }
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest floor in [floor, 1] that keeps at least `needed`. Positive floats order as their bits do.
template <bool Count>
float raise_floor(const float* weights, int size, float floor, float needed) {
  uint32_t low = load<uint32_t>(&floor), high = 0x3f800000;
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (measure<Count>(weights, size, load<float>(&middle)) >= needed) low = middle;
    else high = middle - 1;
  }
  return load<float>(&low);
}

// Walks the kept weights in token order to the point that `uniform` picks.
inline int pick(const float* weights, int size, float floor, double uniform) {
  constexpr int kRun = 4 * kLanes;
  double total = 0;
  for (int i = 0; i < size; i += kRun) total += measure<false>(weights + i, kRun, floor);
  double left = uniform * total;
  int start = 0;
  for (int i = 0; i < size; i += kRun) {
    const float mass = measure<false>(weights + i, kRun, floor);
    if (mass == 0) continue;
    start = i;
    if (left < mass) break;
    left -= mass;
  }
  int token = start;
  for (int i = start; i < start + kRun && left >= 0; i++)
    if (weights[i] >= floor) token = i, left -= weights[i];
  return token;
}

// Returns -1 if the logits hold a NaN or no finite maximum. `weights` is padded to a multiple of 64.
inline int sample_row(const float* logits, int vocabulary, const Draw& draw, float* weights) {
  Vec top = splat(-kInfinity), nans = {};
  for (int i = 0; i < vocabulary; i += kLanes) {
    const Vec x = load_some(logits + i, vocabulary - i, -kInfinity);
    top = larger(top, x);
    nans += x == x ? Vec{} : splat(1);
  }
  const float highest = max_of(top);
  if (sum_of(nans) > 0 || highest == kInfinity || highest == -kInfinity) return -1;
  if (draw.temperature == 0) {
    int token = 0;
    while (logits[token] != highest) token++;
    return token;
  }

  const int size = ceil_div(vocabulary, 4 * kLanes) * 4 * kLanes;
  for (int i = 0; i < size; i += kLanes)
    store(weights + i, exp_of((load_some(logits + i, vocabulary - i, -kInfinity) - highest) / draw.temperature));
  float floor = __FLT_MIN__;
  if (draw.top_k > 0 && draw.top_k < vocabulary) floor = raise_floor<true>(weights, size, floor, draw.top_k);
  if (draw.top_p < 1)
    floor = raise_floor<false>(weights, size, floor, draw.top_p * measure<false>(weights, size, floor));
  return pick(weights, size, draw.min_p > floor ? draw.min_p : floor, draw.uniform);
}

}  // namespace
}  // namespace manymodal
