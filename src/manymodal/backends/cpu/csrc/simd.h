// Vectors of whatever width this file is being compiled for.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ops.h"

#if defined(__SANITIZE_ADDRESS__)  // checking every access of the unrolled code takes many minutes to compile
#define ALWAYS_INLINE inline
#define UNROLL
#else
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace manymodal {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32, kTileRows = 5;
#else
constexpr int kLanes = 4, kRegisters = 16, kTileRows = 2;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// How far ahead of a product its weights are asked for.
constexpr int kLeadBytes = 768;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
using Bf16 = uint16_t;

constexpr float kInfinity = __builtin_inff();

constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

// Reads `count` floats, which may be fewer than a vector's worth or none, and fills the other lanes.
ALWAYS_INLINE Vec load_some(const float* from, int count, float fill) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

// Into the L2 cache. The address may lie outside any allocation: a prefetch never faults.
ALWAYS_INLINE void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or GCC drops a loop or a call that does nothing else
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
ALWAYS_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// Adding this, 1.5 * 2^23, leaves the nearest integer in a float's low bits.
constexpr float kRounder = 12582912.0f;

ALWAYS_INLINE void store(float* to, Vec v) { memcpy(to, &v, sizeof v); }

ALWAYS_INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; i++) to[i] = v[i];
}

// To an aligned place that will not be read soon, without first fetching it. Call finish_streaming() after the last.
ALWAYS_INLINE void stream(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

ALWAYS_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

#if defined(__AVX512BF16__)
ALWAYS_INLINE void store(Bf16* to, Vec v) {
  const __m256bh rounded = _mm512_cvtneps_pbh(v);
  memcpy(to, &rounded, sizeof rounded);
}
#else
ALWAYS_INLINE void store(Bf16* to, Vec v) {
  const Bits bits = (Bits)v, nearest = v != v ? Bits{} + 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Shorts rounded = __builtin_convertvector(nearest, Shorts);
  memcpy(to, &rounded, sizeof rounded);
}
#endif

ALWAYS_INLINE float widened(Bf16 x) {
  const uint32_t bits = (uint32_t)x << 16;
  return load<float>(&bits);
}

ALWAYS_INLINE Vec from_bfloat16(Shorts x) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
  return (Vec)((Bits) __builtin_convertvector(x, Ints) << 16);
#endif
}

ALWAYS_INLINE Vec from_float16(Shorts x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  const Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7fff;
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  const Ints normal = (size << 13) + (size < 0x7c00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23));
  return (Vec)((size < 0x400 ? (Ints)subnormal : normal) | (bits & INT32_MIN));
#endif
}

// A byte for each lane, signed or not.
template <class Byte>
ALWAYS_INLINE Vec load_bytes(const Byte* from) {
#if defined(__AVX512F__)
  const __m128i bytes = load<__m128i>(from);
  const Ints wide = (Ints)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
  const Ints wide = (Ints)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  const Ints wide = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(wide, Vec);
}

// Spelled out so that the compiler cannot round one tile shape differently from another.
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Combines halves, which takes fewer steps in a row than going lane by lane.
template <class Combine>
ALWAYS_INLINE float folded(Vec v, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four four = load<Four>(&v);
  UNROLL for (int i = 4; i < kLanes; i += 4) four = combine(four, load<Four>((const float*)&v + i));
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

ALWAYS_INLINE float sum_of(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#else
  return folded(v, [](auto a, auto b) { return a + b; });
#endif
}

ALWAYS_INLINE float max_of(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(v);
#else
  return folded(v, [](auto a, auto b) { return b > a ? b : a; });
#endif
}

// e^x for x up to 88, to about two units in the last place, and exactly 0 below -87.
// With x = n ln 2 + r, it is 2^n times the Taylor series of e^r.
ALWAYS_INLINE Vec exp_of(Vec x) {
  const Vec shifted = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Vec series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (float term : kTerms) series = multiply_add(series, r, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < splat(-87.0f) ? Vec{} : series * power;
}

// e^(x * scale) for x up to 0, as exactly as a cache of the given type deserves. For all but float32 it is a fitted
// polynomial for 2^f on [0, 1), good to 3e-6: a thousandth of bfloat16's own rounding.
template <class Stored>
ALWAYS_INLINE Vec scaled_exp(Vec x, float scale) {
  if (std::is_same_v<Stored, float>) return exp_of(x * scale);
  const Vec exponent = x * (scale * 1.44269504f);
  const auto power_of = [](Vec fraction) {
    Vec series = splat(0.01352067f);
    constexpr float kTerms[] = {0.05203788f, 0.24142675f, 0.69300692f, 1.00000249f};
    UNROLL for (float term : kTerms) series = multiply_add(series, fraction, splat(term));
    return series;
  };
#if defined(__AVX512F__)
  return _mm512_scalef_ps(power_of(_mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)), exponent);
#elif defined(__AVX2__)
  const Vec bounded = _mm256_max_ps(splat(-127.0f), exponent), whole = _mm256_floor_ps(bounded);  // a NaN survives
  return power_of(bounded - whole) * (Vec)((Bits)(whole + (kRounder + 127)) << 23);
#else
  return exp_of(x * scale);
#endif
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp_of(-larger(x, splat(-87.0f)))); }
ALWAYS_INLINE Vec silu(Vec x) { return x * sigmoid(x); }

}  // namespace
}  // namespace manymodal
