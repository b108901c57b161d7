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

enum {
    TILE = 64,   /* a TILE x TILE panel stays in the first-level cache */
    BLOCK = 256, /* rows that pass through all the layers together */
    PAD = 16,    /* spreads a column over the cache's sets, and has room for the row's 1/std */
};

typedef struct {
    const float *at;
    int64_t down, across; /* one of the two is 1 */
} Matrix;

typedef struct {
    int64_t members, rows, layers, layer_norm;
    const int64_t *sizes; /* of the input, then of each layer's output */
    const float *input;
    float *const *parameters; /* each layer's weight, then its bias, with the members first */
    float *hidden;            /* values before the ReLU, by member, block, layer and row */
    float *scratch;
} Network;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static float total(__m256 v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
}

/* Which of eight entries count: not the zeros, nor the negatives if `relu`. NaN always counts. */
static __m256 counting(const float *x, int relu) {
    __m256 v = _mm256_loadu_ps(x), zero = _mm256_setzero_ps();
    return relu ? _mm256_cmp_ps(v, zero, _CMP_NLE_UQ) : _mm256_cmp_ps(v, zero, _CMP_NEQ_UQ);
}

/* For each row, a bit for each of its first `depth` entries that counts. */
static void find_entries(uint64_t *masks, Matrix x, int64_t rows, int64_t depth, int relu) {
    int64_t r = 0;
    for (; x.across == 1 && depth == TILE && r < rows; r++) {
        masks[r] = 0;
        for (int k = 0; k < TILE; k += 8)
            masks[r] |= (uint64_t)_mm256_movemask_ps(counting(x.at + r * x.down + k, relu)) << k;
    }
    for (; x.down == 1 && r + 8 <= rows; r += 8) {
        __m256i halves[2] = {{0}};
        for (int k = 0; k < depth; k++)
            halves[k / 32] |= _mm256_castps_si256(counting(x.at + k * x.across + r, relu)) &
                              _mm256_set1_epi32(1u << k % 32);
        for (int i = 0; i < 8; i++)
            masks[r + i] = ((__v8su)halves[0])[i] | (uint64_t)((__v8su)halves[1])[i] << 32;
    }
    for (; r < rows; r++) {
        masks[r] = 0;
        for (int k = 0; k < depth; k++) {
            float value = x.at[r * x.down + k * x.across];
            masks[r] |= (uint64_t)(relu ? !(value <= 0) : value != 0) << k;
        }
    }
}

static void pack(float panel[TILE][TILE], Matrix w, int64_t depth) {
    if (w.across == 1)
        for (int k = 0; k < depth; k++) memcpy(panel[k], w.at + k * w.down, sizeof panel[k]);
    else
        for (int n = 0; n < TILE; n++)
            for (int k = 0; k < depth; k++) panel[k][n] = w.at[n * w.across + k];
}

static Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.down + column * m.across, m.down, m.across};
}

/* y += x w, or relu(x) w, for x of rows x inner and w of inner x columns. */
static void add_product(float *y, int64_t y_down, Matrix x, int relu, Matrix w, int64_t rows,
                        int64_t inner, int64_t columns) {
    _Alignas(64) float panel[TILE][TILE];
    uint64_t masks[BLOCK];
    for (int64_t r0 = 0; r0 < rows; r0 += BLOCK)
        for (int64_t k0 = 0; k0 < inner; k0 += TILE) {
            int64_t height = least(BLOCK, rows - r0), depth = least(TILE, inner - k0);
            Matrix part = from(x, r0, k0);
            find_entries(masks, part, height, depth, relu);
            for (int64_t n0 = 0; n0 < columns; n0 += TILE) {
                pack(panel, from(w, k0, n0), depth);
                for (int64_t r = 0; r < height; r++) {
                    float *out = y + (r0 + r) * y_down + n0;
                    const float *row = part.at + r * part.down;
                    __m256 sums[TILE / 8];
                    for (int i = 0; i < TILE / 8; i++) sums[i] = _mm256_loadu_ps(out + 8 * i);
                    for (uint64_t mask = masks[r]; mask; mask &= mask - 1) {
                        int64_t k = __builtin_ctzll(mask);
                        __m256 entry = _mm256_broadcast_ss(row + k * part.across);
                        for (int i = 0; i < TILE / 8; i++)
                            sums[i] = _mm256_fmadd_ps(entry, ((__m256 *)panel[k])[i], sums[i]);
                    }
                    for (int i = 0; i < TILE / 8; i++) _mm256_storeu_ps(out + 8 * i, sums[i]);
                }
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
        _mm256_storeu_ps(out + k, _mm256_and_ps(_mm256_loadu_ps(x + k), counting(z + k, 1)));
}

static void add_scaled(float *restrict y, float factor, const float *restrict x, int64_t size) {
    for (int64_t k = 0; k < size; k++) y[k] += factor * x[k];
}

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

static Matrix layer_input(const Network *net, int64_t member, int64_t first, int64_t layer) {
    if (layer == 0) return (Matrix){net->input + first * net->sizes[0], net->sizes[0], 1};
    return (Matrix){values(net, member, first, layer - 1), net->sizes[layer] + PAD, 1};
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
                for (int64_t r = 0; r < rows; r++)
                    memcpy(z + r * down, bias(net, net->parameters, m, l), size * sizeof *z);
                Matrix w = {weight(net, net->parameters, m, l), size, 1};
                add_product(z, down, layer_input(net, m, first, l), l > 0, w, rows, net->sizes[l],
                            size);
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

/* Adds to the gradients that are not NULL: the parameters', laid out as they are, or the input's. */
void backward(const Network *net, const float *output_gradient, float *const *gradients,
              float *input_gradient, int64_t widest) {
    int64_t last = net->layers - 1, width = net->sizes[last], outputs = net->sizes[last + 1];
    int64_t down = widest + PAD, inputs = net->sizes[0];
    float *here = net->scratch, *below = here + BLOCK * down, *active = below + BLOCK * down;
    float *head = active + width, *head_gradient = head + width * outputs;
    for (int64_t m = 0; m < net->members; m++) {
        transpose(head, weight(net, net->parameters, m, last), width, outputs);
        memset(head_gradient, 0, width * outputs * sizeof(float));
        for (int64_t first = 0; first < net->rows; first += BLOCK) {
            int64_t rows = least(BLOCK, net->rows - first);
            Matrix top = layer_input(net, m, first, last);
            memset(here, 0, rows * down * sizeof(float));
            for (int64_t r = 0; r < rows; r++, output_gradient += outputs) {
                if (gradients) gate(active, top.at + r * top.down, top.at + r * top.down, width);
                for (int64_t j = 0; j < outputs; j++) {
                    if (output_gradient[j] == 0) continue;
                    add_scaled(here + r * down, output_gradient[j], head + j * width, width);
                    if (!gradients) continue;
                    add_scaled(head_gradient + j * width, output_gradient[j], active, width);
                    bias(net, gradients, m, last)[j] += output_gradient[j];
                }
            }
            for (int64_t l = last - 1; l >= 0; l--) {
                int64_t fan_in = net->sizes[l], size = net->sizes[l + 1];
                const float *w = weight(net, net->parameters, m, l);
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
                if (gradients)
                    add_product(weight(net, gradients, m, l), size, (Matrix){x.at, 1, x.down},
                                l > 0, gradient, fan_in, rows, size);
                if (l == 0) break;
                memset(below, 0, rows * down * sizeof(float));
                add_product(below, down, gradient, 0, (Matrix){w, 1, size}, rows, size, fan_in);
                float *done = here;
                here = below, below = done;
            }
        }
        if (gradients) transpose(weight(net, gradients, m, last), head_gradient, outputs, width);
    }
}
