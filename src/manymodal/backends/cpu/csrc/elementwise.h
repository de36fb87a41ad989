// Operations that change each value of a row by itself.
#pragma once
#include "simd.h"

namespace manymodal {
namespace {

inline void gate_row(const SigmoidGate& op, int row) {
  const float* source = op.source.data + row * op.source.stride;
  float* target = op.target.data + row * op.target.stride;
  for (int i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes)
    store_some(target + i, left, load_some(target + i, left, 0) * sigmoid(load_some(source + i, left, 0)));
}

}  // namespace
}  // namespace manymodal
