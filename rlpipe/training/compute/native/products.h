/* Matrix products that can skip the left factor's zeros. Each entry of the result is summed in the
 * order of the inner index, however the work is cut up.
 */
#pragma once
#include "vectors.h"

enum {
    TILE = 64,                           /* columns come in multiples of this */
    WIDEST = LANES == 16 ? 128 : TILE,   /* eight sums at once keep the multipliers busy */
    BLOCK = 256,                         /* rows that share a panel */
};

#define EACH_VECTOR(k, size) \
    for (int64_t tile = 0; tile < size; tile += TILE) \
        UNROLLED for (int64_t i = 0, k = tile; i < TILE / LANES; i++, k += LANES)

/* A piece of the right factor, which stays in the first-level cache. */
typedef float Panel[TILE][WIDEST];

typedef struct {
    float *at;
    int64_t down, across; /* one of the two is 1, or 0 to repeat a row or a number */
} Matrix;

typedef enum { ALL, NONZERO, POSITIVE } Entries; /* which entries of a factor count */

/* y = start + x w, for x of rows x inner and w of inner x columns. `start` may be y. */
typedef struct {
    Matrix y, start, x, w;
    int64_t rows, inner, columns;
    Entries of_x, of_w; /* unless ALL, the factor is a hidden layer's, or its transpose */
    float *sums;        /* if given, gains the sums of w's columns */
} Product;

static float zeros[WIDEST];
static const Matrix NOTHING = {zeros, 0, 0};

INLINE Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.down + column * m.across, m.down, m.across};
}

INLINE Matrix turned(Matrix m) { return (Matrix){m.at, m.across, m.down}; }

/* NaN always counts. */
INLINE Mask skipped(const float *x, Entries entries) {
    return entries == POSITIVE ? VECTOR(x) <= 0 : VECTOR(x) == 0;
}

INLINE uint64_t first_bits(int64_t count) { return ~0ull >> (64 - count); }

/* For each row, a bit for each entry that counts. */
INLINE void find_entries(uint64_t *masks, Matrix x, int64_t rows, int64_t depth, Entries entries) {
    for (int64_t r = 0; x.across == 1 && r < rows; r++) {
        uint64_t mask = 0;
        EACH(i, TILE / LANES)
            mask |= bits(skipped(x.at + r * x.down + LANES * i, entries)) << LANES * i;
        masks[r] = ~mask;
    }
    for (int64_t r = 0; x.across != 1 && r < rows; r += 4 * LANES) {
        Words halves[2][4];
        for (int half = 0; half < 2; half++) {
            Words found[4] = {{0}};
            for (int64_t k = least(depth, 32 * half + 32) - 1; k >= 32 * half; k--)
                EACH(i, 4)
                    found[i] += found[i] - (Words)skipped(from(x, r + LANES * i, k).at, entries);
            EACH(i, 4) halves[half][i] = found[i];
        }
        for (int i = 0; i < 4; i++)
            for (int j = 0; j < LANES; j++)
                masks[r + LANES * i + j] =
                    ~(halves[0][i][j] | (uint64_t)halves[1][i][j] << 32) & first_bits(depth);
    }
}

INLINE void pack(Panel panel, Matrix w, Entries entries, int64_t depth, int width) {
    for (int k = 0; w.across == 1 && k < depth; k++)
        EACH_VECTOR(n, width) {
            Vector v = VECTOR(w.at + k * w.down + n);
            VECTOR(panel[k] + n) = entries == POSITIVE ? gated(v, v) : v;
        }
    for (int n = 0; w.across != 1 && n < width; n += 4)
        for (int k = 0; k < TILE; k += 4) {
            Quad square[4];
            EACH(i, 4) square[i] = QUAD(w.at + (n + i) * w.across + k);
            transpose_square(square);
            EACH(i, 4) QUAD(panel[k + i] + n) = square[i];
        }
}

/* y = start + x panel, from the entries of x that each row's mask names. */
INLINE void sparse_strip(Matrix y, Matrix start, Matrix x, const uint64_t *masks,
                         const float *panel, int64_t rows, int vectors) {
    for (; rows--; y.at += y.down, start.at += start.down, x.at += x.down) {
        Vector sums[WIDEST / LANES];
        EACH(i, vectors) sums[i] = VECTOR(start.at + LANES * i);
        for (uint64_t mask = *masks++; mask; mask &= mask - 1) {
            uint64_t k = __builtin_ctzll(mask);
            Vector entry = repeated(x.at[k * x.across]);
            const float *weights = panel + k * WIDEST;
            __asm__("" : "+r"(weights), "+r"(x.at)); /* keeps the addressing to one register each */
            EACH(i, vectors) sums[i] = fused(entry, VECTOR(weights + LANES * i), sums[i]);
        }
        EACH(i, vectors) VECTOR(y.at + LANES * i) = sums[i];
    }
}

APART void sparse_tile(const Product *p, int64_t first, const uint64_t *masks, Panel panel) {
    const int vectors = least((p->columns == WIDEST ? WIDEST : TILE) / LANES, REGISTERS / 2);
    for (int64_t n = 0; n < p->columns; n += vectors * LANES) {
        Matrix y = from(p->y, first, n), start = from(p->start, first, n), x = from(p->x, first, 0);
        int64_t rows = p->rows - first;
        if (vectors * LANES > TILE) sparse_strip(y, start, x, masks, *panel + n, rows, WIDEST / LANES);
        else sparse_strip(y, start, x, masks, *panel + n, rows, least(TILE / LANES, REGISTERS / 2));
    }
}

/* The same from all entries, for six rows that share each load. */
APART void dense_rows(const Product *p, int64_t first, Panel panel) {
    enum { VECTORS = REGISTERS / 8 };
    int64_t down = p->x.down, across = p->x.across;
    for (int64_t n = 0; n < p->columns; n += VECTORS * LANES) {
        Vector sums[6][VECTORS];
        Matrix start = from(p->start, first, n), y = from(p->y, first, n);
        EACH(r, 6) EACH(i, VECTORS) sums[r][i] = VECTOR(start.at + r * start.down + LANES * i);
        const float *x = p->x.at + first * down, *w = *panel + n, *end = w + p->inner * WIDEST;
        do {
            EACH(r, 6) EACH(i, VECTORS)
                sums[r][i] = fused(repeated(x[r * down]), VECTOR(w + LANES * i), sums[r][i]);
            x += across, w += WIDEST;
        } while (w < end);
        EACH(r, 6) EACH(i, VECTORS) VECTOR(y.at + r * y.down + LANES * i) = sums[r][i];
    }
}

/* A product of at most BLOCK rows, TILE inner entries and WIDEST columns. */
INLINE void tile(const Product *p, const uint64_t *masks) {
    _Alignas(64) Panel panel;
    uint64_t all = first_bits(p->inner), full[5] = {all, all, all, all, all};
    if (p->of_w == ALL) pack(panel, p->w, ALL, p->inner, p->columns);
    else pack(panel, p->w, POSITIVE, p->inner, p->columns);
    if (p->sums) {
        float one = 1;
        Matrix sums = {p->sums, 0, 1};
        sparse_tile(&(Product){sums, sums, {&one}, .rows = 1, .columns = p->columns}, 0, full, panel);
    }
    int64_t r = 0;
    for (; p->of_x == ALL && r + 6 <= p->rows; r += 6) dense_rows(p, r, panel);
    sparse_tile(p, r, p->of_x == ALL ? full : masks, panel);
}

APART void multiply(const Product *whole) {
    uint64_t masks[BLOCK];
    Product p = *whole;
    for (int64_t r = 0; r < whole->rows; r += BLOCK)
        for (int64_t k = 0; k < whole->inner; k += TILE) {
            p.rows = least(BLOCK, whole->rows - r), p.inner = least(TILE, whole->inner - k);
            p.x = from(whole->x, r, k);
            if (p.of_x == POSITIVE) find_entries(masks, p.x, p.rows, p.inner, POSITIVE);
            if (p.of_x == NONZERO) find_entries(masks, p.x, p.rows, p.inner, NONZERO);
            for (int64_t n = 0; n < whole->columns; n += WIDEST) {
                p.columns = least(WIDEST, whole->columns - n);
                p.y = from(whole->y, r, n), p.w = from(whole->w, k, n);
                p.start = k ? p.y : from(whole->start, r, n);
                p.sums = whole->sums && !r ? whole->sums + n : 0;
                tile(&p, masks);
            }
        }
}
