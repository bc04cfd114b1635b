#include <immintrin.h>

#define WIDTH 8
#define LOOPS avx2_loops
#define LOOPS_NAME "avx2"
#include "vectors.h"

INLINE Ints load_bf16(const void *at) {
    return (Ints)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(at)), 16);
}
INLINE Ints load_f16(const void *at) { return (Ints)_mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE Doubles widen(Floats x, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
}
INLINE Ints clear(Ints x, Ints mask) { return (Ints)_mm256_andnot_ps((Floats)mask, (Floats)x); }
INLINE Floats poison(Ints x, Ints mask) { return _mm256_or_ps((Floats)x, (Floats)mask); }
INLINE Floats lesser(Floats x, Floats y) { return _mm256_min_ps(x, y); }
INLINE Floats greater(Floats x, Floats y) { return _mm256_max_ps(x, y); }
INLINE Longs multiply_halves(Longs x) {
    return (Longs)_mm256_mul_epu32((__m256i)x, (__m256i)(x >> 32));
}

#include "block_loops.h"
