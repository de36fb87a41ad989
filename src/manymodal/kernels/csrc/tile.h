// The one matrix product behind linear layers, attention scores and attention outputs.
// An output is always summed in the same order, so a row's result never depends on its neighbours.
#pragma once
#include "integers.h"
#include "simd.h"

namespace manymodal {
namespace {

// What a stored type is multiplied by, and summed as.
template <class Stored>
struct Arithmetic {
  using Left = float;
  using Sum = Vec;
};
#if defined(__AVX512BF16__)
template <>
struct Arithmetic<Bf16> {
  using Left = Bf16;
  using Sum = Vec;
};
#endif
template <>
struct Arithmetic<int8_t> {
  using Left = int16_t;
  using Sum = Ints;
};
template <class Stored>
using Left = typename Arithmetic<Stored>::Left;

constexpr int kSideVecs = kSide / kLanes;

template <class Stored>
constexpr int index_in_square(int step, int column) {
  return sizeof(Stored) == 4 ? step * kSide + column : (step / 2 * kSide + column) * 2 + step % 2;
}

ALWAYS_INLINE Vec load_step(const float* square, int step, int column) {
  return load(square + index_in_square<float>(step, column));
}

ALWAYS_INLINE Vec load_step(const Bf16* square, int step, int column) {
  const Bits pairs = load<Bits>(square + index_in_square<Bf16>(step & ~1, column));
  return (Vec)(step % 2 ? pairs & 0xffff0000u : pairs << 16);
}

// Each add_pair adds two steps. `pairs` points at them in one square, or in two side by side.
template <int Height, int Width, class Stored>
ALWAYS_INLINE void add_pair(Vec (&sums)[Height][Width], const float* left, const Stored* const* pairs) {
  UNROLL for (int odd = 0; odd < 2; odd++) {
    Vec right[Width];
    UNROLL for (int v = 0; v < Width; v++) right[v] = load_step(pairs[v / kSideVecs], odd, v % kSideVecs * kLanes);
    UNROLL for (int row = 0; row < Height; row++) {
      const Vec factor = splat(left[row * kSide + odd]);
      UNROLL for (int v = 0; v < Width; v++) sums[row][v] = multiply_add(factor, right[v], sums[row][v]);
    }
  }
}

#if defined(__AVX512BF16__)
template <int Height, int Width>
ALWAYS_INLINE void add_pair(Vec (&sums)[Height][Width], const Bf16* left, const Bf16* const* pairs) {
  __m512bh right[Width];
  UNROLL for (int v = 0; v < Width; v++) right[v] = load<__m512bh>(pairs[v]);
  UNROLL for (int row = 0; row < Height; row++) {
    const __m512bh factors = (__m512bh)_mm512_set1_epi32(load<int32_t>(left + row * kSide));
    UNROLL for (int v = 0; v < Width; v++) sums[row][v] = _mm512_dpbf16_ps(sums[row][v], factors, right[v]);
  }
}
#endif

template <int Height, int Width>
ALWAYS_INLINE void add_pair(Ints (&sums)[Height][Width], const int16_t* left, const int8_t* const* pairs) {
  Ints right[Width];
  UNROLL for (int v = 0; v < Width; v++) right[v] = widen_pairs(pairs[v / kSideVecs] + v % kSideVecs * kLanes * 2);
  UNROLL for (int row = 0; row < Height; row++) {
    const Ints factors = load<int32_t>(left + row * kSide) + Ints{};
    UNROLL for (int v = 0; v < Width; v++) sums[row][v] = multiply_add_pairs(factors, right[v], sums[row][v]);
  }
}

// A square to multiply by, and memory to ask for meanwhile: `wanted` bytes from `ahead` on.
// That may lie outside any allocation, since a prefetch never faults.
template <class Stored>
struct Reading {
  const Stored* square;
  uintptr_t ahead;
  size_t wanted;
};

template <class Stored>
constexpr size_t kSquareBytes = kSquare * sizeof(Stored);

#if defined(__AVX512F__)
#define UNROLL_PAIRS UNROLL
#else
#define UNROLL_PAIRS _Pragma("GCC unroll 1")  // unrolled, the sums spill out of the registers
#endif

template <class Stored, int Height, class Locate>
void multiply_fixed(const Left<Stored>* left, int chunks, Locate square_at, void* out) {
  using Sum = typename Arithmetic<Stored>::Sum;
  constexpr int kHalves = (Height + 1) * 2 * kSideVecs + 2 <= kRegisters ? 2 : 1, kWidth = kHalves * kSideVecs;
  for (int first = 0; first < 2; first += kHalves) {
    Sum sums[Height][kWidth];
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++) sums[row][v] = Sum{};
    for (int chunk = 0; chunk < chunks; chunk++) {
      Reading<Stored> halves[kHalves];
      UNROLL for (int half = 0; half < kHalves; half++) halves[half] = square_at(chunk, first + half);
      UNROLL_PAIRS for (size_t step = 0; step < kSide; step += 2) {
        const Stored* pairs[kHalves];
        UNROLL for (int half = 0; half < kHalves; half++) {
          const auto& [square, ahead, wanted] = halves[half];
          pairs[half] = square + step * kSide;
          UNROLL for (size_t part = 0; part < (sizeof(Stored) == 4 ? 2 : 1); part++)
            __builtin_prefetch((const void*)(ahead + (step + part) * (wanted / kSide)), 0, 2);
        }
        add_pair(sums, left + chunk * Height * kSide + step, pairs);
      }
    }
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++)
      ((Sum*)out)[((first + v / kSideVecs) * Height + row) * kSideVecs + v % kSideVecs] = sums[row][v];
  }
}

// Multiplies `left`, [chunk][height][16], by the two columns of squares that square_at(chunk, half)
// reads. Writes `out`, which is aligned to a vector, as [half][height][16].
template <class Stored, int Height = kTileRows, class Locate>
ALWAYS_INLINE void multiply_tile(int height, const Left<Stored>* left, int chunks, Locate square_at, void* out) {
  if (height == Height) return multiply_fixed<Stored, Height>(left, chunks, square_at, out);
  if constexpr (Height > 1) multiply_tile<Stored, Height - 1>(height, left, chunks, square_at, out);
}

}  // namespace
}  // namespace manymodal
