// The one GEMM behind linear layers, attention scores and attention outputs.
// An output is always summed in the same order, so a row's result never depends on its neighbours.
#pragma once
#include "int16_tile.h"
#include "integers.h"
#include "simd.h"

namespace manymodal {
namespace {

struct Fp8 {
  int8_t e4m3;
};
template <class Stored>
constexpr bool kIsFp8 = std::is_same_v<Stored, Fp8>;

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
template <>
struct Arithmetic<int16_t> : Arithmetic<int8_t> {};
template <class Stored>
using Left = typename Arithmetic<Stored>::Left;

constexpr int kSideVecs = kSide / kLanes;

template <class Stored>
constexpr int index_in_square(int step, int column) {
  return sizeof(Stored) == 4 || kIsFp8<Stored> ? step * kSide + column : (step / 2 * kSide + column) * 2 + step % 2;
}

ALWAYS_INLINE Vec load_step(const float* square, int step, int column) {
  return load(square + index_in_square<float>(step, column));
}

// A bfloat16 is the top half of a float. A load that puts it there needs only a mask, in the same instruction.
// With AVX-512 a shift takes a load as well, and for an even step it spares one that would span two cache lines.
ALWAYS_INLINE Vec load_step(const Bf16* square, int step, int column) {
  const int index = index_in_square<Bf16>(step, column);
  const bool shifts = kLanes == 16 ? step % 2 == 0 : index == 0;
  return (Vec)(shifts ? load<Bits>(square + index) << 16 : load<Bits>(square + index - 1) & 0xffff0000u);
}

// Its bits, moved into a float16, mean a 256th of its value.
constexpr float kFp8Factor = 256;

ALWAYS_INLINE Vec load_step(const Fp8* square, int step, int column) {
  const Fp8* from = square + index_in_square<Fp8>(step, column);
#if defined(__AVX512F__)
  const Shorts wide = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
  const Shorts wide = (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  const Shorts wide = {from[0].e4m3, from[1].e4m3, from[2].e4m3, from[3].e4m3};
#endif
  return from_float16(wide * 128 & ~0x4000);
}

// There are few registers to spare, and a compiler that reorders the unrolled loop moves or spills the sums.
ALWAYS_INLINE Vec multiply_add_in_order(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Each add_pair adds an even step and the next, of one square or of two side by side.
template <int Height, int Width, class Stored>
ALWAYS_INLINE void add_pair(Vec (&sums)[Height][Width], const float* left, const Stored* const* squares, int even) {
  UNROLL for (int odd = 0; odd < 2; odd++) {
    Vec right[Width];
    UNROLL for (int v = 0; v < Width; v++) right[v] = load_step(squares[v / kSideVecs], even + odd, v % kSideVecs * kLanes);
    UNROLL for (int row = 0; row < Height; row++) {
      const Vec factors = splat(left[row * kSide + even + odd]);
      UNROLL for (int v = 0; v < Width; v++) sums[row][v] = multiply_add_in_order(factors, right[v], sums[row][v]);
    }
  }
}

#if defined(__AVX512BF16__)
template <int Height, int Width>
ALWAYS_INLINE void add_pair(Vec (&sums)[Height][Width], const Bf16* left, const Bf16* const* squares, int even) {
  __m512bh right[Width];
  UNROLL for (int v = 0; v < Width; v++) right[v] = load<__m512bh>(squares[v] + even * kSide);
  UNROLL for (int row = 0; row < Height; row++) {
    const __m512bh factors = (__m512bh)_mm512_set1_epi32(load<int32_t>(left + row * kSide + even));
    UNROLL for (int v = 0; v < Width; v++) sums[row][v] = _mm512_dpbf16_ps(sums[row][v], factors, right[v]);
  }
}
#endif

template <int Height, int Width, class Stored>
ALWAYS_INLINE void add_pair(Ints (&sums)[Height][Width], const int16_t* left, const Stored* const* squares, int even) {
  Ints right[Width];
  UNROLL for (int v = 0; v < Width; v++)
    right[v] = load_pairs(squares[v / kSideVecs] + index_in_square<Stored>(even, v % kSideVecs * kLanes));
  UNROLL for (int row = 0; row < Height; row++) {
    const Ints factors = load<int32_t>(left + row * kSide + even) + Ints{};
    UNROLL for (int v = 0; v < Width; v += 2) multiply_add_pairs(factors, right + v, sums[row][v], sums[row][v + 1]);
  }
}

template <class Stored>
constexpr int kSquareLines = kSquare * sizeof(Stored) / 64;

template <class Stored>
ALWAYS_INLINE void prefetch(const Stored* square, size_t bytes_ahead, int lines) {
  UNROLL for (int line = 0; line < kSquareLines<Stored>; line++) {
    if (line == lines) break;
    prefetch_line((const void*)((uintptr_t)square + bytes_ahead + line * 64));
  }
}

// How much of a product is wanted. Steps past it must be zeros, and columns past it may be left out.
struct Extent {
  int steps, columns = kPanel;
};

// Inlined, it would share its registers with the caller. Closures that are passed by value stall on their way through the stack.
template <class Stored, int Lead, int Height, class Locate, class Keep>
__attribute__((noinline)) void multiply_fixed(const Left<Stored>* left, Extent extent, const Locate& locate, const Keep& keeper,
                                              const float* so_far) {
  const Locate square_at = locate;
  const Keep keep = keeper;
  using Sum = typename Arithmetic<Stored>::Sum;
  constexpr int kHalves = (Height + 1) * 2 * kSideVecs + 2 <= kRegisters ? 2 : 1, kWidth = kHalves * kSideVecs;
  constexpr int kLead = Height == 1 && kIsInt16<Stored> ? Lead / 2 : Lead;  // so short a loop runs ahead by itself
  // A whole chunk of AVX-512's float product is more code than the processor keeps decoded.
  constexpr int kUnrolledSteps = kLanes == 16 && std::is_same_v<Left<Stored>, float> ? 2 : kSide;
  _Pragma("GCC unroll 1") for (int first = 0; first * kSide < extent.columns; first += kHalves) {
    Sum sums[Height][kWidth];
    const auto place = [=](int row, int v) { return ((first + v / kSideVecs) * Height + row) * kSide + v % kSideVecs * kLanes; };
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++)
      sums[row][v] = so_far ? load<Sum>(so_far + place(row, v)) : Sum{};
    for (int chunk = 0, steps_left = extent.steps; steps_left > 0; chunk++, steps_left -= kSide) {
      const Stored* squares[kHalves];
      UNROLL for (int half = 0; half < kHalves; half++) squares[half] = square_at(chunk, first + half);
      constexpr int kPairLines = ceil_div(kSquareLines<Stored>, kSide / 2);
      _Pragma("GCC unroll 1") for (int step = 0; step < kSide; step += kUnrolledSteps) {
        UNROLL for (int even = 0; even < kUnrolledSteps; even += 2) {
          if (!Lead && kIsInteger<Stored> && kHalves == 1 && even == kSide / 2 && steps_left <= even) break;  // as for heads of 72
          if (Lead && even * kSide * sizeof(Stored) % 64 == 0)
            UNROLL for (const Stored* square : squares) prefetch(square + even * kSide, kLead, kPairLines);
          const Left<Stored>* factors = left + chunk * Height * kSide + step;
          if constexpr (kHasInt16Tile && kIsInt16<Stored> && kHalves == 1) {
            if (even % (kSide / 2) == 0) add_half_square(sums, factors + even, squares[0] + even * kSide);
          } else {
            add_pair(sums, factors, squares, even);
          }
        }
        UNROLL for (const Stored*& square : squares) square += kUnrolledSteps * kSide;
      }
    }
    UNROLL for (int row = 0; row < Height; row++) UNROLL for (int v = 0; v < kWidth; v++)
      keep(place(row, v), row, first * kSide + v * kLanes, sums[row][v]);
  }
}

// Multiplies `left`, [chunk][height][16], by the two columns of squares that square_at(chunk, half) points to.
// Each vector of the result goes to keep(place, row, column, sums), where `place` is in [half][height][16].
// The sums start from `so_far`, laid out likewise, if there is one.
// With a `Lead`, each line read asks for the one so many bytes on, which streams memory better than asking in bursts.
template <class Stored, int Lead = 0, int Height = kTileRows, class Locate, class Keep>
ALWAYS_INLINE void multiply_tile(int height, const Left<Stored>* left, Extent extent, const Locate& square_at, const Keep& keep,
                                 const float* so_far = nullptr) {
  if (height == Height) return multiply_fixed<Stored, Lead, Height>(left, extent, square_at, keep, so_far);
  if constexpr (Height > 1) multiply_tile<Stored, Lead, Height - 1>(height, left, extent, square_at, keep, so_far);
}

// Keeps a tile's result as it is.
struct Into {
  float* out;
  ALWAYS_INLINE void operator()(int place, int, int, Vec sums) const { store(out + place, sums); }
};

}  // namespace
}  // namespace manymodal
