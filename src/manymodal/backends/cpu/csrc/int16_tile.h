// The inner loop of AVX2's int16 product, where a prompt spends most of its time.
// A tile needs all 16 registers, and from shorter statements the compiler makes code that moves and spills the sums.
#pragma once
#include "simd.h"

namespace manymodal {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
constexpr bool kHasInt16Tile = true;
#else
constexpr bool kHasInt16Tile = false;
#endif

// Both products come first, which keeps more of the vector units busy.
#define ADD_ROW(row, first, second)                                    \
  ".if " #row " < %c[height]\n\t"                                      \
  "vpbroadcastd 32 * " #row " + 4 * \\pair + 0(%[left]), %%ymm15\n\t"  \
  "vpmaddwd %%ymm12, %%ymm15, %%ymm14\n\t"                             \
  "vpmaddwd %%ymm13, %%ymm15, %%ymm15\n\t"                             \
  "vpaddd %%ymm14, " first ", " first "\n\t"                           \
  "vpaddd %%ymm15, " second ", " second "\n\t"                         \
  ".endif\n\t"

// Adds eight steps of one square.
template <int Height>
ALWAYS_INLINE void add_half_square(Ints (&sums)[Height][2], const int16_t* left, const int16_t* right) {
  const auto read = [&](int i) { return i < 2 * Height ? sums[i / 2][i % 2] : Ints{}; };
  // Results that went straight to the array would keep it in memory.
  Ints a = read(0), b = read(1), c = read(2), d = read(3), e = read(4), f = read(5);
  Ints g = read(6), h = read(7), i = read(8), j = read(9), k = read(10), l = read(11);
#if defined(__AVX2__)
  asm volatile(
      ".irp pair, 0, 1, 2, 3\n\t"
      "vmovdqu 64 * \\pair + 0(%[right]), %%ymm12\n\t"
      "vmovdqu 64 * \\pair + 32(%[right]), %%ymm13\n\t"
      ADD_ROW(0, "%0", "%1") ADD_ROW(1, "%2", "%3") ADD_ROW(2, "%4", "%5")
      ADD_ROW(3, "%6", "%7") ADD_ROW(4, "%8", "%9") ADD_ROW(5, "%10", "%11")
      ".endr"
      : "+x"(a), "+x"(b), "+x"(c), "+x"(d), "+x"(e), "+x"(f), "+x"(g), "+x"(h), "+x"(i), "+x"(j), "+x"(k), "+x"(l)
      : [left] "r"(left), [right] "r"(right), [height] "i"(Height), "m"(*(const int16_t(*)[Height * kSide - kSide / 2])left),
        "m"(*(const int16_t(*)[kSquare / 2])right)
      : "xmm12", "xmm13", "xmm14", "xmm15");
#endif
  const Ints added[][2] = {{a, b}, {c, d}, {e, f}, {g, h}, {i, j}, {k, l}};
  UNROLL for (int row = 0; row < Height; row++) sums[row][0] = added[row][0], sums[row][1] = added[row][1];
}

#undef ADD_ROW

}  // namespace
}  // namespace manymodal
