// The one matrix product behind linear layers, attention scores and attention outputs.
// An output is always summed in the same order, so a row's result never depends on its neighbours.
#pragma once
#include "simd.h"

namespace manymodal {
namespace {

// The left-hand side is bfloat16 only where the processor multiplies that type directly.
template <class Stored>
struct LeftType {
  using type = float;
};
#if defined(__AVX512BF16__)
template <>
struct LeftType<Bf16> {
  using type = Bf16;
};
#endif
template <class Stored>
using Left = typename LeftType<Stored>::type;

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

template <int Height, int Width, class Stored>
ALWAYS_INLINE void add_squares(Vec (&sums)[Height][Width], const float* left, const Stored* const* squares) {
  _Pragma("GCC unroll 1") for (int pair = 0; pair < kSide / 2; pair++) {
    UNROLL for (int odd = 0; odd < 2; odd++) {
      Vec right[Width];
      UNROLL for (int v = 0; v < Width; v++)
        right[v] = load_step(squares[v / kSideVecs] + pair * 2 * kSide, odd, v % kSideVecs * kLanes);
      UNROLL for (int row = 0; row < Height; row++) {
        const Vec factor = splat(left[row * kSide + pair * 2 + odd]);
        UNROLL for (int v = 0; v < Width; v++) sums[row][v] = multiply_add(factor, right[v], sums[row][v]);
      }
    }
  }
}

#if defined(__AVX512BF16__)
template <int Height, int Width>
ALWAYS_INLINE void add_squares(Vec (&sums)[Height][Width], const Bf16* left, const Bf16* const* squares) {
  UNROLL for (int step = 0; step < kSide; step += 2) {
    __m512bh right[Width];
    UNROLL for (int v = 0; v < Width; v++) right[v] = load<__m512bh>(squares[v] + step * kSide);
    UNROLL for (int row = 0; row < Height; row++) {
      const __m512bh factors = (__m512bh)_mm512_set1_epi32(load<int32_t>(left + row * kSide + step));
      UNROLL for (int v = 0; v < Width; v++) sums[row][v] = _mm512_dpbf16_ps(sums[row][v], factors, right[v]);
    }
  }
}
#endif

template <class Stored, int Height, class Locate>
void multiply_fixed(const Left<Stored>* left, int chunks, Locate square_at, float* out) {
  constexpr int kHalvesAtOnce = Height * 2 * kSideVecs <= kSums ? 2 : 1, kWidth = kHalvesAtOnce * kSideVecs;
  for (int first = 0; first < 2; first += kHalvesAtOnce) {
    Vec sums[Height][kWidth];
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++) sums[row][v] = Vec{};
    for (int chunk = 0; chunk < chunks; chunk++) {
      const Stored* squares[kHalvesAtOnce];
      UNROLL for (int half = 0; half < kHalvesAtOnce; half++) squares[half] = square_at(chunk, first + half);
      add_squares(sums, left + chunk * Height * kSide, squares);
    }
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++)
      store(out + ((first + v / kSideVecs) * Height + row) * kSide + v % kSideVecs * kLanes, sums[row][v]);
  }
}

// Multiplies `left`, [chunk][height][16], by the two columns of squares that square_at(chunk, half)
// points to. Writes `out` as [half][height][16].
template <class Stored, int Height = kTileRows, class Locate>
ALWAYS_INLINE void multiply_tile(int height, const Left<Stored>* left, int chunks, Locate square_at, float* out) {
  if (height == Height) return multiply_fixed<Stored, Height>(left, chunks, square_at, out);
  if constexpr (Height > 1) multiply_tile<Stored, Height - 1>(height, left, chunks, square_at, out);
}

// Interleaves the two halves of an array, which compilers turn into vector shuffles.
template <int Size, class T>
ALWAYS_INLINE void zip_halves(const T* __restrict from, T* __restrict to) {
  for (int i = 0; i < Size / 2; i++) to[2 * i] = from[i], to[2 * i + 1] = from[Size / 2 + i];
}

// Swaps a square's steps and columns. Each zip rotates the bits of an element's index by one.
ALWAYS_INLINE void transpose(const float* from, float* to) {
  alignas(64) float other[kSquare];
  zip_halves<kSquare>(from, other), zip_halves<kSquare>(other, to);
  zip_halves<kSquare>(to, other), zip_halves<kSquare>(other, to);
}

ALWAYS_INLINE void transpose(const Bf16* from, Bf16* to) {
  constexpr int kPairs = kSquare / 2;
  alignas(64) uint32_t pairs[kPairs], other[kPairs];
  alignas(64) Bf16 by_column[kSquare];
  memcpy(pairs, from, sizeof pairs);
  zip_halves<kPairs>(pairs, other), zip_halves<kPairs>(other, pairs), zip_halves<kPairs>(pairs, other);
  memcpy(by_column, other, sizeof other);
  UNROLL for (int i = 0; i < kSquare; i += 2 * kSide) zip_halves<2 * kSide>(by_column + i, to + i);
}

template <class Stored>
constexpr int kSquareLines = kSquare * sizeof(Stored) / 64;

// The address may lie outside any allocation: a prefetch never faults.
ALWAYS_INLINE void prefetch(const void* base, size_t first_line, int lines) {
  for (int line = 0; line < lines; line++)
    __builtin_prefetch((const void*)((uintptr_t)base + (first_line + line) * 64), 0, 2);
}

}  // namespace
}  // namespace manymodal
