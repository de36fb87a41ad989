// Turns bfloat16 weights into int16. Every scale is a power of two, so all but the smallest weights stay exact.
// Inputs are scaled until their weights are alike in size. An input with tiny weights and huge activations,
// which language models do have, would otherwise lose its own digits and cost its neighbours theirs.
#pragma once
#include "linear.h"

namespace manymodal {
namespace {

// Reads `count` weights, which may be fewer than a vector's worth or none, and leaves the other lanes zero.
ALWAYS_INLINE Vec load_some(const Bf16* from, int count) {
  Shorts bits = {};
  if (count >= kLanes) bits = load<Shorts>(from);
  else for (int i = 0; i < count; i++) bits[i] = from[i];
  return (Vec)((Bits) __builtin_convertvector(bits, Ints) << 16);
}

ALWAYS_INLINE float power_of_two_below(float x) {
  const uint32_t bits = load<uint32_t>(&x) & 0x7f800000u;
  return load<float>(&bits);
}

ALWAYS_INLINE Vec inverse_of_power_of_two(Vec x) { return (Vec)(0x7f000000u - (Bits)x); }

inline void sum_magnitudes(const void* weights, int inputs, Range rows, float* sums) {
  for (size_t row = rows.begin; row < (size_t)rows.end; row++)
    for (int i = 0; i < inputs; i += kLanes)
      store(sums + i, load(sums + i) + magnitude(load_some((const Bf16*)weights + row * inputs + i, inputs - i)));
}

inline void scale_inputs(const Linear& op, const float* mean_magnitudes) {
  constexpr float kLeast = 0x1p-100f, kMost = 0x1p100f;
  float* scales = (float*)PackedPanel<int16_t>(op, 0).input_scales;
  for (int i = 0; i < op.inputs; i++) {
    const float mean = mean_magnitudes[i];
    scales[i] = mean < kLeast ? kLeast : mean < kMost ? power_of_two_below(mean) : 1;
  }
}

// `at(step)` gives a vector of one output's weights. NaN if any of them is not finite.
template <class At>
ALWAYS_INLINE float output_scale(int depth, At at) {
  Vec peaks = splat(1e-15f), poison = {};
  float longest = 0;  // squared
  for (int start = 0; start < depth; start += kScaledSteps) {
    Vec squares = {};
    for (int step = start; step < smaller(start + kScaledSteps, depth); step += kLanes) {
      const Vec x = at(step);
      peaks = larger(peaks, magnitude(x)), squares = multiply_add(x, x, squares);
    }
    const float total = sum_of(squares);
    longest = total > longest ? total : longest, poison += squares * 0.0f;
  }
  const float by_peak = max_of(peaks) / kInt16Range, by_length = __builtin_sqrtf(longest) / kWeightLength;
  return 2 * power_of_two_below(by_peak > by_length ? by_peak : by_length) + sum_of(poison);
}

inline void convert_panel(const Linear& op, const void* weights, int index) {
  const PackedPanel<int16_t> panel(op, index);
  const int depth = ceil_div(op.inputs, kSide) * kSide;
  const bool gated = op.activation == Activation::swiglu;
  for (int column = 0; column < kPanel; column++) {
    const int half = column / kSide, output = gated ? index * kSide + column % kSide : index * kPanel + column;
    if (output >= op.outputs) continue;
    const Bf16* row = (const Bf16*)weights + (size_t)(output + gated * half * op.outputs) * op.inputs;
    const auto at = [&](int step) {
      return load_some(row + step, op.inputs - step) * inverse_of_power_of_two(load(panel.input_scales + step));
    };
    const float scale = ((float*)panel.scales)[column] = output_scale(depth, at);
    for (int step = 0; step < depth; step += kLanes) {
      int16_t rounded[kLanes];
      store_rounded(rounded, at(step) * (1 / scale));
      int16_t* square = (int16_t*)panel.square(step / kSide, half);
      UNROLL for (int i = 0; i < kLanes; i += 2)
        memcpy(square + index_in_square<int16_t>(step % kSide + i, column % kSide), rounded + i, 2 * sizeof(int16_t));
    }
  }
}

constexpr Conversion kToInt16 = {sum_magnitudes, scale_inputs, convert_panel};

}  // namespace
}  // namespace manymodal
