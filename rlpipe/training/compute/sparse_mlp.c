/* A ReLU network's forward and backward pass in float32, for processors with AVX2.
 *
 * Half or more of the inputs of a layer that follows a ReLU are zero. A dense product multiplies
 * them all the same, and here they are skipped. Nothing is approximated. sparse_mlp.py compiles
 * this file and owns every buffer. Hidden widths are multiples of TILE.
 */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* For functions whose strides and choices must be constants where they are used. */
#define INLINE static inline __attribute__((always_inline))

enum {
    TILE = 64,   /* a TILE x TILE panel stays in the first-level cache */
    BLOCK = 256, /* rows that pass through all the layers together */
    PAD = 16,    /* spreads a column over the cache's sets, and has room for the row's 1/std */
};

typedef struct {
    float *at;
    int64_t down, across; /* one of the two is 1, or 0 to repeat a row or a number */
} Matrix;

typedef struct {
    int64_t members, rows, layers, layer_norm;
    const int64_t *sizes; /* of the input, then of each layer's output */
    float *input;
    float *hidden; /* values before the ReLU, by member, block, layer and row */
    float *scratch;
    float *parameters[]; /* each layer's weight, then its bias, with the members first */
} Network;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static float total(__m256 v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
}

typedef enum { ALL, NONZERO, POSITIVE } Entries; /* which entries of a factor count */

/* Which of eight entries count. NaN always does. */
static __m256 counting(const float *x, Entries entries) {
    __m256 v = _mm256_loadu_ps(x), zero = _mm256_setzero_ps();
    return entries == POSITIVE ? _mm256_cmp_ps(v, zero, _CMP_NLE_UQ)
                               : _mm256_cmp_ps(v, zero, _CMP_NEQ_UQ);
}

/* For each row, a bit for each entry that counts. x is a hidden layer's, or its transpose. */
INLINE void find_entries(uint64_t *masks, Matrix x, int64_t rows, int64_t depth, Entries entries) {
    for (int64_t r = 0; x.across == 1 && r < rows; r++) {
        uint64_t mask = 0;
        for (int k = 0; k < TILE; k += 8)
            mask |= (uint64_t)_mm256_movemask_ps(counting(x.at + r * x.down + k, entries)) << k;
        masks[r] = mask;
    }
    for (int64_t r = 0; x.across != 1 && r < rows; r += 32) {
        __m256i halves[2][4] = {{{0}}};
        for (int half = 0; half < 2; half++)
            for (int64_t k = least(depth, 32 * half + 32) - 1; k >= 32 * half; k--)
                for (int i = 0; i < 4; i++) /* a true comparison is -1 */
                    halves[half][i] = _mm256_sub_epi32(
                        _mm256_slli_epi32(halves[half][i], 1),
                        _mm256_castps_si256(counting(x.at + k * x.across + r + 8 * i, entries)));
        for (int i = 0; i < 32; i++)
            masks[r + i] = ((__v8su)halves[0][i / 8])[i % 8] |
                           (uint64_t)((__v8su)halves[1][i / 8])[i % 8] << 32;
    }
}

INLINE void pack(float panel[TILE][TILE], Matrix w, int64_t depth) {
    for (int k = 0; w.across == 1 && k < depth; k++)
        for (int n = 0; n < TILE; n += 8)
            _mm256_store_ps(panel[k] + n, _mm256_loadu_ps(w.at + k * w.down + n));
    for (int n = 0; w.across != 1 && n < TILE; n += 4)
        for (int k = 0; k < TILE; k += 4) {
            __m128 square[4];
            for (int i = 0; i < 4; i++) square[i] = _mm_loadu_ps(w.at + (n + i) * w.across + k);
            _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
            for (int i = 0; i < 4; i++) _mm_store_ps(panel[k + i] + n, square[i]);
        }
}

static Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.down + column * m.across, m.down, m.across};
}

/* y = start + x panel, from the entries of x that the masks name. */
INLINE void sparse_tile(Matrix y, Matrix start, Matrix x, const uint64_t *masks,
                        float panel[TILE][TILE], int64_t rows) {
    for (int64_t r = 0; r < rows; r++) {
        const float *row = x.at + r * x.down;
        __m256 sums[TILE / 8];
        for (int i = 0; i < TILE / 8; i++)
            sums[i] = _mm256_loadu_ps(start.at + r * start.down + 8 * i);
        for (uint64_t mask = masks[r]; mask; mask &= mask - 1) {
            uint64_t k = _tzcnt_u64(mask);
            __m256 entry = _mm256_broadcast_ss(row + k * x.across);
            const __m256 *weights = (__m256 *)panel[k];
            __asm__("" : "+r"(weights), "+r"(row)); /* keeps the addressing to one register each */
            for (int i = 0; i < TILE / 8; i++)
                sums[i] = _mm256_fmadd_ps(entry, weights[i], sums[i]);
        }
        for (int i = 0; i < TILE / 8; i++) _mm256_storeu_ps(y.at + r * y.down + 8 * i, sums[i]);
    }
}

/* The same from all entries. Six rows share each load, and the last row fills up a short six. */
INLINE void dense_tile(Matrix y, Matrix start, Matrix x, int64_t depth, float panel[TILE][TILE],
                       int64_t rows) {
    for (int64_t first = 0; first < rows; first += 6)
        for (int n = 0; n < TILE; n += 16) {
            int64_t r[6];
            __m256 sums[12];
            for (int i = 0; i < 6; i++) r[i] = least(first + i, rows - 1);
            for (int i = 0; i < 12; i++)
                sums[i] = _mm256_loadu_ps(start.at + r[i / 2] * start.down + n + i % 2 * 8);
            for (int64_t k = 0; k < depth; k++)
                for (int i = 0; i < 12; i++) {
                    __m256 entry = _mm256_set1_ps(x.at[r[i / 2] * x.down + k * x.across]);
                    sums[i] = _mm256_fmadd_ps(entry, *(__m256 *)&panel[k][n + i % 2 * 8], sums[i]);
                }
            for (int i = 0; i < 12; i++)
                _mm256_storeu_ps(y.at + r[i / 2] * y.down + n + i % 2 * 8, sums[i]);
        }
}

/* y = start + x w, for x of rows x inner and w of inner x columns. `start` may be y. */
INLINE void product(Matrix y, Matrix start, Matrix x, Entries entries, Matrix w, int64_t rows,
                    int64_t inner, int64_t columns) {
    _Alignas(64) float panel[TILE][TILE];
    uint64_t masks[BLOCK];
    for (int64_t r0 = 0; r0 < rows; r0 += BLOCK)
        for (int64_t k0 = 0; k0 < inner; k0 += TILE) {
            int64_t height = least(BLOCK, rows - r0), depth = least(TILE, inner - k0);
            Matrix part = from(x, r0, k0);
            if (entries != ALL) find_entries(masks, part, height, depth, entries);
            for (int64_t n0 = 0; n0 < columns; n0 += TILE) {
                Matrix out = from(y, r0, n0), before = k0 ? out : from(start, r0, n0);
                pack(panel, from(w, k0, n0), depth);
                if (entries == ALL) dense_tile(out, before, part, depth, panel, height);
                else sparse_tile(out, before, part, masks, panel, height);
            }
        }
}

static float dot(const float *a, const float *b, int64_t size) {
    __m256 sums[4] = {{0}};
    for (int64_t k = 0; k < size; k += 32)
        for (int i = 0; i < 4; i++)
            sums[i] = _mm256_fmadd_ps(_mm256_loadu_ps(a + k + 8 * i),
                                      _mm256_loadu_ps(b + k + 8 * i), sums[i]);
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static float mean(const float *x, int64_t size) {
    __m256 sums[4] = {{0}};
    for (int64_t k = 0; k < size; k += 32)
        for (int i = 0; i < 4; i++) sums[i] += _mm256_loadu_ps(x + k + 8 * i);
    return total((sums[0] + sums[1]) + (sums[2] + sums[3])) / size;
}

/* x, where z is positive, and zero elsewhere. */
static void gate(float *out, const float *x, const float *z, int64_t size) {
    for (int64_t k = 0; k < size; k += 8)
        _mm256_storeu_ps(out + k, _mm256_and_ps(_mm256_loadu_ps(x + k), counting(z + k, POSITIVE)));
}

static void add_scaled(float *restrict y, float factor, const float *restrict x, int64_t size) {
    for (int64_t k = 0; k < size; k++) y[k] += factor * x[k];
}

static void clear(float *x, int64_t size) { memset(x, 0, size * sizeof *x); }

static void transpose(float *out, const float *in, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = 0; r < rows; r++) out[c * rows + r] = in[r * columns + c];
}

static void normalise(float *z, int64_t size) {
    float centre = mean(z, size);
    for (int64_t k = 0; k < size; k++) z[k] -= centre;
    float inverse_std = z[size] = 1 / sqrtf(dot(z, z, size) / size + 1e-5f);
    for (int64_t k = 0; k < size; k++) z[k] *= inverse_std;
}

static void through_normalise(float *restrict gradient, const float *restrict z, int64_t size) {
    float centre = mean(gradient, size), along = dot(gradient, z, size) / size;
    for (int64_t k = 0; k < size; k++) gradient[k] = (gradient[k] - centre - along * z[k]) * z[size];
}

static float *weight(const Network *net, float *const *tensors, int64_t member, int64_t layer) {
    return tensors[2 * layer] + member * net->sizes[layer] * net->sizes[layer + 1];
}

static float *bias(const Network *net, float *const *tensors, int64_t member, int64_t layer) {
    return tensors[2 * layer + 1] + member * net->sizes[layer + 1];
}

/* A hidden layer's values for the block of rows that begins at `first`. */
static float *values(const Network *net, int64_t member, int64_t first, int64_t layer) {
    int64_t before = 0, all = 0;
    for (int64_t l = 0; l + 1 < net->layers; l++) {
        before += l < layer ? net->sizes[l + 1] + PAD : 0;
        all += net->sizes[l + 1] + PAD;
    }
    return net->hidden + (member * net->rows + first) * all +
           least(BLOCK, net->rows - first) * before;
}

INLINE Matrix layer_input(const Network *net, int64_t member, int64_t first, int64_t layer) {
    float *at = layer ? values(net, member, first, layer - 1) : net->input + first * net->sizes[0];
    return (Matrix){at, net->sizes[layer] + (layer ? PAD : 0), 1};
}

void forward(const Network *net, float *output) {
    int64_t last = net->layers - 1, width = net->sizes[last], outputs = net->sizes[last + 1];
    float *active = net->scratch, *head = active + width;
    for (int64_t m = 0; m < net->members; m++) {
        transpose(head, weight(net, net->parameters, m, last), width, outputs);
        for (int64_t first = 0; first < net->rows; first += BLOCK) {
            int64_t rows = least(BLOCK, net->rows - first);
            for (int64_t l = 0; l < last; l++) {
                int64_t size = net->sizes[l + 1], down = size + PAD;
                float *z = values(net, m, first, l);
                Matrix x = layer_input(net, m, first, l), y = {z, down, 1};
                Matrix w = {weight(net, net->parameters, m, l), size, 1};
                Matrix b = {bias(net, net->parameters, m, l), 0, 1};
                product(y, b, x, l ? POSITIVE : ALL, w, rows, net->sizes[l], size);
                for (int64_t r = 0; net->layer_norm && r < rows; r++) normalise(z + r * down, size);
            }
            Matrix z = layer_input(net, m, first, last);
            for (int64_t r = 0; r < rows; r++, output += outputs) {
                gate(active, z.at + r * z.down, z.at + r * z.down, width);
                for (int64_t j = 0; j < outputs; j++)
                    output[j] = bias(net, net->parameters, m, last)[j] +
                                dot(active, head + j * width, width);
            }
        }
    }
}

/* Writes the gradients that are not NULL: the parameters', laid out as they are, or the input's. */
void backward(const Network *net, float *output_gradient, float *const *gradients,
              float *input_gradient) {
    int64_t last = net->layers - 1, width = net->sizes[last], outputs = net->sizes[last + 1];
    int64_t down = 0, inputs = net->sizes[0];
    for (int64_t l = 1; l <= last; l++)
        if (net->sizes[l] + PAD > down) down = net->sizes[l] + PAD;
    for (int64_t l = 0; gradients && l <= last; l++) {
        clear(weight(net, gradients, 0, l), net->members * net->sizes[l] * net->sizes[l + 1]);
        clear(bias(net, gradients, 0, l), net->members * net->sizes[l + 1]);
    }
    if (input_gradient) clear(input_gradient, net->rows * inputs);
    float *here = net->scratch, *below = here + BLOCK * down, *active = below + BLOCK * down;
    float zeros[TILE] = {0};
    Matrix nothing = {zeros, 0, 0};
    float *head = active + width, *head_gradient = head + width * outputs;
    for (int64_t m = 0; m < net->members; m++) {
        transpose(head, weight(net, net->parameters, m, last), width, outputs);
        clear(head_gradient, width * outputs);
        for (int64_t first = 0; first < net->rows; first += BLOCK) {
            int64_t rows = least(BLOCK, net->rows - first);
            Matrix top = layer_input(net, m, first, last);
            Matrix given = {output_gradient + (m * net->rows + first) * outputs, outputs, 1};
            product((Matrix){here, down, 1}, nothing, given, ALL, (Matrix){head, width, 1}, rows,
                    outputs, width);
            for (int64_t r = 0; gradients && r < rows; r++) {
                gate(active, top.at + r * top.down, top.at + r * top.down, width);
                for (int64_t j = 0; j < outputs; j++) {
                    add_scaled(head_gradient + j * width, given.at[r * outputs + j], active, width);
                    bias(net, gradients, m, last)[j] += given.at[r * outputs + j];
                }
            }
            for (int64_t l = last - 1; l >= 0; l--) {
                int64_t fan_in = net->sizes[l], size = net->sizes[l + 1];
                float *w = weight(net, net->parameters, m, l);
                const float *z = values(net, m, first, l);
                for (int64_t r = 0; r < rows; r++, z += size + PAD) {
                    float *row = here + r * down;
                    gate(row, row, z, size);
                    if (net->layer_norm) through_normalise(row, z, size);
                    if (gradients) add_scaled(bias(net, gradients, m, l), 1, row, size);
                    for (int64_t i = 0; l == 0 && input_gradient && i < inputs; i++)
                        input_gradient[(first + r) * inputs + i] += dot(row, w + i * size, size);
                }
                Matrix x = layer_input(net, m, first, l), gradient = {here, down, 1};
                if (gradients) {
                    Matrix sum = {weight(net, gradients, m, l), size, 1};
                    Matrix turned = {x.at, 1, x.down};
                    product(sum, sum, turned, l ? POSITIVE : ALL, gradient, fan_in, rows, size);
                }
                if (l == 0) break;
                product((Matrix){below, down, 1}, nothing, gradient,
                        net->layer_norm ? ALL : NONZERO, (Matrix){w, 1, size}, rows, size, fan_in);
                float *done = here;
                here = below, below = done;
            }
        }
        if (gradients) transpose(weight(net, gradients, m, last), head_gradient, outputs, width);
    }
}
