/* Products in bfloat16, on Intel's matrix units (AMX) or else with AVX-512. Both factors are rounded,
 * and sums stay in float32. An entry's sum has one order, however rows and columns are shared out.
 */
#pragma once
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "products.h"

/* A matrix register has SIDE rows of SIDE pairs, so it holds DEPTH inner entries of a factor. */
enum { SIDE = 16, DEPTH = 32 };
typedef __m512i Register[SIDE];
typedef Register Strip[BLOCK / DEPTH]; /* SIDE rows or columns, by up to BLOCK inner entries */

INLINE __m512i rounded(Vector low, Vector high, Entries entries) {
    const Vector zero = {0}; /* comes first, so that NaN stays */
    if (entries == POSITIVE) low = _mm512_max_ps(zero, low), high = _mm512_max_ps(zero, high);
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

/* From the two halves of a vector to pairs. */
INLINE __m512i interleaved(__m512i halves) {
    const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_epi16((__m512i)(lanes | (lanes + SIDE) << 16), halves);
}

INLINE void transpose_register(Register rows) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    EACH(shuffle, 4) {
        Register before;
        EACH(i, SIDE) before[i] = rows[i];
        EACH(i, SIDE)
            rows[i] = _mm512_permutex2var_epi32(before[i / 2], i % 2 ? high : low, before[i / 2 + 8]);
    }
}

/* Rounds a register's worth of m, which has `rows` rows and `inner` entries left. A left factor's
 * register has a row for each of m's, and a right factor's has a column.
 */
INLINE void fill(Register out, Matrix m, int64_t rows, int64_t inner, Entries entries, int right) {
    Register found;
    const float *at = m.at;
    if (m.across == 1) {
        EACH(i, SIDE) {
            found[i] = rounded(VECTOR(at), VECTOR(at + LANES), entries);
            at += i + 1 < rows ? m.down : 0;
        }
    } else {
        EACH(i, SIDE) {
            Vector even = 2 * i < inner ? VECTOR(at) : (Vector){0};
            Vector odd = 2 * i + 1 < inner ? VECTOR(at + m.across) : (Vector){0};
            found[i] = interleaved(rounded(even, odd, entries));
            at += 2 * m.across;
        }
    }
    if ((m.across == 1) == right) transpose_register(found);
    EACH(i, SIDE) out[i] = found[i];
}

APART void fill_left(Strip strip, Matrix x, int64_t rows, int64_t inner, Entries entries) {
    for (int64_t k = 0; k < inner; k += DEPTH)
        if (entries == POSITIVE) fill(strip[k / DEPTH], from(x, 0, k), rows, inner - k, POSITIVE, 0);
        else fill(strip[k / DEPTH], from(x, 0, k), rows, inner - k, ALL, 0);
}

/* In the order of memory, since weights are seldom in the core's own cache. */
APART void fill_right(Strip strips[], Matrix w, int64_t inner, int64_t columns) {
    for (int64_t k = 0; w.across == 1 && k < inner; k += DEPTH)
        for (int64_t n = 0; n < columns; n += SIDE)
            fill(strips[n / SIDE][k / DEPTH], turned(from(w, k, n)), SIDE, inner - k, ALL, 1);
    for (int64_t n = 0; w.across != 1 && n < columns; n += SIDE)
        for (int64_t k = 0; k < inner; k += DEPTH)
            fill(strips[n / SIDE][k / DEPTH], turned(from(w, k, n)), SIDE, inner - k, ALL, 1);
}

#ifdef __AMX_BF16__
static const _Alignas(64) struct {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} REGISTER_SHAPES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

/* Linux lends the registers only to a process that asks (ARCH_REQ_XCOMP_PERM, XTILEDATA). */
int claim_matrix_units(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

/* GCC does not know that the matrix instructions touch memory. */
#define BARRIER __asm__ volatile("" ::: "memory")

/* y = start + x w, for two strips of each factor. */
INLINE void square(Matrix y, Matrix start, Strip x[2], Strip w[2], int64_t inner) {
    BARRIER;
    _tile_loadd(0, start.at, 4 * start.down);
    _tile_loadd(1, start.at + SIDE, 4 * start.down);
    _tile_loadd(2, from(start, SIDE, 0).at, 4 * start.down);
    _tile_loadd(3, from(start, SIDE, SIDE).at, 4 * start.down);
    for (int64_t k = 0; k * DEPTH < inner; k++) {
        _tile_loadd(4, x[0][k], 64);
        _tile_stream_loadd(6, w[0][k], 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, w[1][k], 64);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, x[1][k], 64);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        /* Storing a register is slow where its memory is not at hand. */
        EACH(i, 8) __builtin_prefetch(from(y, 4 * k + i / 2, SIDE * (i % 2)).at, 1, 3);
    }
    _tile_stored(0, y.at, 4 * y.down);
    _tile_stored(1, y.at + SIDE, 4 * y.down);
    _tile_stored(2, from(y, SIDE, 0).at, 4 * y.down);
    _tile_stored(3, from(y, SIDE, SIDE).at, 4 * y.down);
    BARRIER;
}
#else
/* The same, eight rows at a time, whose sixteen sums keep both multipliers busy. */
APART void square(Matrix y, Matrix start, Strip x[2], Strip w[2], int64_t inner) {
    typedef int32_t Pair __attribute__((may_alias));
    for (int first = 0; first < DEPTH; first += 8) {
        Vector sums[8][2];
        EACH(r, 8) EACH(i, 2) sums[r][i] = VECTOR(from(start, first + r, SIDE * i).at);
        for (int64_t k = 0; k * DEPTH < inner; k++) {
            const Pair *pairs = (const Pair *)&x[first / SIDE][k][first % SIDE];
            for (int p = 0; p < SIDE; p++)
                EACH(r, 8) EACH(i, 2)
                    sums[r][i] = _mm512_dpbf16_ps(
                        sums[r][i], (__m512bh)_mm512_set1_epi32(pairs[SIDE * r + p]), (__m512bh)w[i][k][p]);
        }
        EACH(r, 8) EACH(i, 2) VECTOR(from(y, first + r, SIDE * i).at) = sums[r][i];
    }
}
#endif

/* The same for the last rows, which do not fill a square. */
APART void short_square(Matrix y, Matrix start, Strip x[2], Strip w[2], int64_t inner, int64_t rows) {
    _Alignas(64) float room[DEPTH][DEPTH] = {{0}};
    for (int64_t r = 0; r < rows; r++) memcpy(room[r], from(start, r, 0).at, sizeof room[r]);
    square((Matrix){*room, DEPTH, 1}, (Matrix){*room, DEPTH, 1}, x, w, inner);
    for (int64_t r = 0; r < rows; r++) memcpy(from(y, r, 0).at, room[r], sizeof room[r]);
}

static void add_columns(float *sums, Matrix w, int64_t rows, int64_t columns) {
    for (int64_t n = 0; n < columns; n += TILE) {
        Vector found[TILE / LANES];
        EACH(i, TILE / LANES) found[i] = VECTOR(sums + n + LANES * i);
        for (int64_t r = 0; r < rows; r++)
            EACH(i, TILE / LANES) found[i] += VECTOR(w.at + r * w.down + n + LANES * i);
        EACH(i, TILE / LANES) VECTOR(sums + n + LANES * i) = found[i];
    }
}

/* As `multiply`, where each factor's contiguous side is a hidden layer's width. */
APART void multiply_rounded(const Product *p) {
    Strip x[2], w[BLOCK / SIDE];
#ifdef __AMX_BF16__
    _tile_loadconfig(&REGISTER_SHAPES);
#endif
    if (p->sums) add_columns(p->sums, p->w, p->inner, p->columns);
    for (int64_t k = 0; k < p->inner; k += BLOCK)
        for (int64_t first = 0; first < p->columns; first += BLOCK) {
            int64_t inner = least(BLOCK, p->inner - k), columns = least(BLOCK, p->columns - first);
            fill_right(w, from(p->w, k, first), inner, columns);
            for (int64_t r = 0; r < p->rows; r += DEPTH) {
                int64_t rows = p->rows - r, second = rows > SIDE ? SIDE : 0;
                fill_left(x[0], from(p->x, r, k), rows, inner, p->of_x);
                fill_left(x[1], from(p->x, r + second, k), rows - second, inner, p->of_x);
                for (int64_t n = 0; n < columns; n += DEPTH) {
                    Matrix y = from(p->y, r, first + n);
                    Matrix start = k ? y : from(p->start, r, first + n);
                    if (rows >= DEPTH) square(y, start, x, w + n / SIDE, inner);
                    else short_square(y, start, x, w + n / SIDE, inner, rows);
                }
            }
        }
#ifdef __AMX_BF16__
    _tile_release();
#endif
}
