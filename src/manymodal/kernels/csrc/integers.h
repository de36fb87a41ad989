// The arithmetic of int8 weights. Activations meet them as int16, which keeps more digits than bfloat16 has.
#pragma once
#include <type_traits>

#include "simd.h"

namespace manymodal {
namespace {

template <class Stored>
constexpr bool kIsInt8 = std::is_same_v<Stored, int8_t>;

constexpr float kInt16Range = 32767;
static_assert(kScaledSteps * 128 * kInt16Range < INT32_MAX);

typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));

// The scale that fits `count` vectors into int16. It is NaN if they hold a NaN or an infinity, and so is the product.
ALWAYS_INLINE float int16_scale(const Vec* run, int count) {
  Vec top = splat(1e-30f), poison = {};
  for (int v = 0; v < count; v++) top = larger(top, larger(run[v], -run[v])), poison += run[v] * 0.0f;
  return max_of(top) / kInt16Range + sum_of(poison);
}

ALWAYS_INLINE void store_rounded(int16_t* to, Vec x) {
  const Shorts rounded = __builtin_convertvector((Ints)(x + kRounder), Shorts);
  memcpy(to, &rounded, sizeof rounded);
}

// Two int8 for each lane, as two int16.
ALWAYS_INLINE Ints widen_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Wide __attribute__((vector_size(4 * kLanes)));
  return (Ints) __builtin_convertvector(load<Narrow>(from), Wide);
#endif
}

// Each lane of `a` and `b` holds two int16. Adds both products to `sums`.
ALWAYS_INLINE Ints multiply_add_pairs(Ints a, Ints b, Ints sums) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  Ints products;  // in assembly, or the compiler regroups the additions and runs out of registers
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
#else
  const auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

}  // namespace
}  // namespace manymodal
