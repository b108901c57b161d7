/* The compiler's generic vectors, as wide as the processor's. Only `fused` and `bits` name
 * instructions. Sums are made in one order for any LANES, so every width gives the same bits,
 * provided that the processor has a fused multiply-add.
 */
#pragma once
#include <stdint.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#elif !defined(LANES) && defined(__AVX2__)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

/* For functions whose sizes and choices must be constants where they are used. */
#define INLINE static inline __attribute__((always_inline))
/* For loops that need every register. */
#define APART static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES))); /* a true comparison is -1 */
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t Places __attribute__((vector_size(16)));

#define VECTOR(address) (*(Vector *)(address))
#define QUAD(address) (*(Quad *)(address))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Places){__VA_ARGS__})
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE Vector repeated(float x) { return x - (Vector){0}; }

/* a b + c */
INLINE Vector fused(Vector a, Vector b, Vector c) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif LANES == 4 && defined(__aarch64__)
    return (Vector)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#elif defined(__FMA__)
    EACH(i, LANES) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

/* A bit for each lane. */
INLINE uint64_t bits(Mask mask) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    uint32_t found = 0;
    EACH(i, LANES) found |= mask[i] & 1 << i;
    return found;
#endif
}

/* x, where z is positive or NaN, and zero elsewhere. */
INLINE Vector gated(Vector x, Vector z) { return (Vector)((Mask)x & ~(z <= 0)); }

INLINE void transpose_square(Quad q[4]) {
    Quad a = SHUFFLE(q[0], q[1], 0, 4, 1, 5), b = SHUFFLE(q[0], q[1], 2, 6, 3, 7);
    Quad c = SHUFFLE(q[2], q[3], 0, 4, 1, 5), d = SHUFFLE(q[2], q[3], 2, 6, 3, 7);
    q[0] = SHUFFLE(a, c, 0, 1, 4, 5), q[1] = SHUFFLE(a, c, 2, 3, 6, 7);
    q[2] = SHUFFLE(b, d, 0, 1, 4, 5), q[3] = SHUFFLE(b, d, 2, 3, 6, 7);
}

/* Sums along four rows at once, each of which has 16 partial sums. */
enum { PARTS = 16 / LANES };
typedef Vector Partial[4][PARTS];

#define EACH_PART(size) \
    for (int64_t start = 0; start < size; start += 16) \
        EACH(r, 4) UNROLLED for (int64_t p = 0, k = start; p < PARTS; p++, k += LANES)

INLINE Quad totals(Partial sums) {
    Quad q[4];
    EACH(r, 4) {
        union { Vector whole; Quad quads[LANES / 4]; } sum = {sums[r][0]};
        if (PARTS == 2) sum.whole += sums[r][1 % PARTS];
        if (PARTS == 4)
            sum.whole = (sum.whole + sums[r][2 % PARTS]) + (sums[r][1 % PARTS] + sums[r][3 % PARTS]);
        UNROLLED for (int half = LANES / 8; half; half /= 2)
            EACH(i, half) sum.quads[i] += sum.quads[i + half];
        q[r] = sum.quads[0];
    }
    transpose_square(q);
    return (q[0] + q[2]) + (q[1] + q[3]);
}
