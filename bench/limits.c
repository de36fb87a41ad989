// This machine's ceilings for inference, as JSON: memory read bandwidth and multiply-add rate.
//   cc -O3 -march=native -ffp-contract=fast -fopenmp limits.c -o limits && OMP_PROC_BIND=true ./limits
// With any argument it measures the memory alone.
// Each is the best of several tries, since a ceiling that was measured low flatters everything under it.
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// CHAINS independent sums hide the multiplier's latency, and still fit in registers.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif
enum { LANES = VECTOR_BYTES / 4, LINE = 64, PAGE = 4096, TRIES = 40, STEPS = 10000000 };

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef unsigned words __attribute__((vector_size(VECTOR_BYTES)));

static volatile float unknown = 1e-3f, sink;  // these keep the compiler from folding or deleting the loops

static inline __attribute__((always_inline)) void read_streams(const char *base, size_t size, int streams, int ahead) {
  const size_t length = size / streams / LINE * LINE;
  words sum = {0};
  for (size_t i = 0; i < length; i += LINE)
    for (int s = 0; s < streams; s++) {
      const char *line = base + s * length + i;
      if (ahead) __builtin_prefetch(line + ahead);
      for (int part = 0; part < LINE; part += VECTOR_BYTES) sum ^= *(const words *)(line + part);
    }
  for (int lane = 0; lane < LANES; lane++) sink = sum[lane];
}

// Processors differ in how many streams, and how much prefetching, it takes to fill the bus.
static double read_bandwidth(void) {
  const size_t size = 1ull << 30, share = (size - PAGE) / omp_get_max_threads() / PAGE * PAGE;
  char *memory = aligned_alloc(1 << 21, size);
  if (!memory) exit(1);
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
#pragma omp parallel
  memset(memory + omp_get_thread_num() * share, 1, share);
  double best = 0;
  for (int try = 0; try < 3; try++)
    for (int streams = 1; streams <= 8; streams *= 2)
      for (int ahead = 0; ahead <= 1024; ahead += 1024) {
        const double start = omp_get_wtime();
#pragma omp parallel
        {
          const char *base = memory + omp_get_thread_num() * share;
          if (streams == 1) read_streams(base, share, 1, ahead);
          if (streams == 2) read_streams(base, share, 2, ahead);
          if (streams == 4) read_streams(base, share, 4, ahead);
          if (streams == 8) read_streams(base, share, 8, ahead);
        }
        best = fmax(best, share * omp_get_max_threads() / (omp_get_wtime() - start));
      }
  free(memory);
  return best;
}

#define UNROLLED _Pragma("GCC unroll 24") for (int i = 0; i < CHAINS; i++)
#define MULTIPLY_LOOP(name, step)                                     \
  static void name(void) {                                            \
    const floats x = (floats){0} + unknown;                           \
    floats sums[CHAINS], total = {0};                                 \
    UNROLLED sums[i] = x + (float)i;                                  \
    for (long n = 0; n < STEPS; n++) UNROLLED step;                   \
    UNROLLED total += sums[i];                                        \
    for (int lane = 0; lane < LANES; lane++) sink = total[lane];      \
  }

#if defined(__aarch64__)
MULTIPLY_LOOP(multiply_float32, __asm__ volatile("fmla %0.4s, %1.4s, %1.4s" : "+w"(sums[i]) : "w"(x)))
#elif defined(__FMA__)
MULTIPLY_LOOP(multiply_float32, __asm__ volatile("vfmadd231ps %1, %1, %0" : "+v"(sums[i]) : "v"(x)))
#else
MULTIPLY_LOOP(multiply_float32, sums[i] = sums[i] * x + x)
#endif

// The fastest way to multiply 16-bit weights, if it is not as floats.
#if defined(__AVX512BF16__)
#define NARROW_PRODUCTS_A_LANE 2
MULTIPLY_LOOP(multiply_narrow, __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(x)))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define NARROW_PRODUCTS_A_LANE 4
MULTIPLY_LOOP(multiply_narrow, __asm__ volatile("bfmmla %0.4s, %1.8h, %1.8h" : "+w"(sums[i]) : "w"(x)))
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define NARROW_PRODUCTS_A_LANE 2
MULTIPLY_LOOP(multiply_narrow, if (i % 2) __asm__ volatile(
    "vpmaddwd %2, %2, %%ymm14\n\tvpmaddwd %2, %2, %%ymm15\n\tvpaddd %%ymm14, %0, %0\n\tvpaddd %%ymm15, %1, %1"
    : "+x"(sums[i - 1]), "+x"(sums[i]) : "x"(x) : "xmm14", "xmm15"))
#endif

static double multiply_rate(void (*loop)(void), int products_a_lane) {
  const double flops = 2.0 * products_a_lane * LANES * CHAINS * STEPS * omp_get_max_threads();
  double best = 0;
  for (int try = 0; try < TRIES; try++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    loop();
    best = fmax(best, flops / (omp_get_wtime() - start));
  }
  return best;
}

int main(int arguments, char **unused) {
  if (arguments > 1) return printf("{\"read_gb_s\": %.2f}\n", read_bandwidth() / 1e9) < 0;
  double flops = multiply_rate(multiply_float32, 1);
#ifdef NARROW_PRODUCTS_A_LANE
  flops = fmax(flops, multiply_rate(multiply_narrow, NARROW_PRODUCTS_A_LANE));
#endif
  printf("{\"read_gb_s\": %.2f, \"gflops\": %.1f}\n", read_bandwidth() / 1e9, flops / 1e9);
}
