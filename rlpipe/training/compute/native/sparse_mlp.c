/* A ReLU network's forward and backward pass in float32.
 *
 * Half or more of the inputs of a layer that follows a ReLU are zero. A dense product multiplies
 * them all the same, and here they are skipped. Nothing is approximated. Threads share out members,
 * rows or columns, and never a sum, so their number changes no bit. Hidden widths are multiples of
 * TILE. Both passes return 0 if memory is short.
 */
#include <stdlib.h>
#include <string.h>

#include "adam.h" /* shares the threads */
#include "products.h"
#include "threads.h"

#ifdef __AVX512BF16__
#include "bfloat16.h"
#define multiply_hidden multiply_rounded
#else
#define multiply_hidden multiply
#endif

enum { PAD = 16 }; /* spreads a column over the cache's sets, and has room for the row's 1/std */

typedef struct {
    int64_t threads, members, rows, layers, layer_norm;
    const int64_t *sizes; /* of the input, then of each layer's output */
    float *input;
    float *hidden;       /* for a backward pass: values before the ReLU, by member and block */
    float *parameters[]; /* each layer's weight, then its bias, with the members first */
} Network;

/* A block of rows, which pass through all the layers together, in a few members. */
typedef struct {
    const Network *net;
    int64_t first, rows, first_member, members;
    int64_t slices;           /* tasks for each member */
    float *outputs;           /* or their gradient */
    float *const *gradients;  /* of the parameters, or NULL */
    float *input_gradients;   /* by member, or NULL */
    float *scratch;           /* for each of the few members, what a Share points to */
    int64_t repeated;         /* leading inputs that are the same in every block */
} Block;

/* One task's member, and where its numbers lie. The head is the last weight's transpose. */
typedef struct {
    const Network *net;
    int64_t member, slice, last, width, outputs;
    float *values, *spare, *head, *head_gradient, *output;
    Matrix common; /* the repeated inputs' part of the first layer, or the sum of its gradients */
} Share;

/* The floats that a row has in the hidden layers below this one. */
static int64_t floats_below(const Network *net, int64_t layer) {
    return layer ? net->sizes[layer] + PAD + floats_below(net, layer - 1) : 0;
}

static int64_t scratch_floats(const Network *net) {
    int64_t last = net->layers - 1;
    return least(BLOCK, net->rows) * (floats_below(net, last) + floats_below(net, 1)) +
           2 * net->sizes[last] * net->sizes[last + 1];
}

static Share share_of(const Block *b, int64_t task) {
    const Network *net = b->net;
    int64_t last = net->layers - 1, width = net->sizes[last], outputs = net->sizes[last + 1];
    int64_t place = task / b->slices, member = b->first_member + place;
    int64_t row = member * net->rows + b->first;
    float *spare = b->scratch + place * scratch_floats(net);
    float *head = spare + least(BLOCK, net->rows) * floats_below(net, last);
    float *values = net->hidden ? net->hidden + row * floats_below(net, last) : spare;
    return (Share){net, member, task % b->slices, last, width, outputs,
                   values, spare, head, head + width * outputs, b->outputs + row * outputs,
                   {head + 2 * width * outputs, floats_below(net, 1), 1}};
}

/* A hidden layer's rows, in a block of values or of their gradients. */
static Matrix layer_of(const Block *b, float *block, int64_t layer) {
    return (Matrix){block + b->rows * floats_below(b->net, layer), b->net->sizes[layer + 1] + PAD, 1};
}

static Matrix input_of(const Block *b, const Share *s, int64_t layer) {
    Matrix input = {b->net->input, b->net->sizes[0], 1};
    return layer ? layer_of(b, s->values, layer - 1) : from(input, b->first, 0);
}

static Matrix weight(const Share *s, float *const *tensors, int64_t layer) {
    const int64_t *sizes = s->net->sizes + layer;
    return (Matrix){tensors[2 * layer] + s->member * sizes[0] * sizes[1], sizes[1], 1};
}

static float *bias(const Share *s, float *const *tensors, int64_t layer) {
    return tensors[2 * layer + 1] + s->member * s->net->sizes[layer + 1];
}

static void transpose(float *out, const float *in, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = 0; r < rows; r++) out[c * rows + r] = in[r * columns + c];
}

/* Four rows at a time hide each other's waits. The last one fills up a short four. */
#define FOUR(row, first, rows) \
    {row(first), row(least(first + 1, rows - 1)), row(least(first + 2, rows - 1)), \
     row(least(first + 3, rows - 1))}

INLINE Quad dots(float *const rows[4], Entries entries, const float *other, int64_t size) {
    Partial sums = {{{0}}};
    EACH_PART(size) {
        Vector v = VECTOR(rows[r] + k);
        sums[r][p] = fused(entries == POSITIVE ? gated(v, v) : v, VECTOR(other + k), sums[r][p]);
    }
    return totals(sums);
}

static void normalise(float *const z[4], int64_t count, int64_t size) {
    Partial sums = {{{0}}}, squares = {{{0}}};
    EACH_PART(size) sums[r][p] += VECTOR(z[r] + k);
    Quad mean = totals(sums) / (float)size;
    EACH_PART(size) {
        Vector centred = VECTOR(z[r] + k) - mean[r];
        squares[r][p] = fused(centred, centred, squares[r][p]);
    }
    Quad variance = totals(squares) / (float)size + 1e-5f;
    for (int r = 0; r < count; r++) {
        float *row = z[r], centre = mean[r], scale = row[size] = 1 / __builtin_sqrtf(variance[r]);
        EACH_VECTOR(k, size) VECTOR(row + k) = (VECTOR(row + k) - centre) * scale;
    }
}

/* From the gradient after the ReLU to that before the layer norm. */
static void through_normalise(float *const gradient[4], float *const z[4], int64_t count,
                              int64_t size) {
    Partial sums = {{{0}}}, products = {{{0}}};
    EACH_PART(size) {
        Vector v = VECTOR(gradient[r] + k) = gated(VECTOR(gradient[r] + k), VECTOR(z[r] + k));
        sums[r][p] += v;
    }
    EACH_PART(size) products[r][p] = fused(VECTOR(gradient[r] + k), VECTOR(z[r] + k), products[r][p]);
    Quad mean = totals(sums) / (float)size, along = totals(products) / (float)-size;
    for (int r = 0; r < count; r++) {
        float *row = gradient[r], *value = z[r], centre = mean[r], scale = value[size];
        Vector slope = repeated(along[r]);
        EACH_VECTOR(k, size)
            VECTOR(row + k) = fused(slope, VECTOR(value + k), VECTOR(row + k) - centre) * scale;
    }
}

static void forward_rows(const void *work, int64_t task) {
    const Block *b = work;
    const Network *net = b->net;
    Share s = share_of(b, task);
    int64_t first = b->rows * s.slice / b->slices, end = b->rows * (s.slice + 1) / b->slices;
    Matrix z = NOTHING;
#define Z(r) from(z, r, 0).at
    for (int64_t l = 0; l < s.last; l++) {
        z = layer_of(b, s.values, l);
        Product p = {from(z, first, 0), {bias(&s, net->parameters, l), 0, 1},
                     from(input_of(b, &s, l), first, 0), weight(&s, net->parameters, l),
                     end - first, net->sizes[l], net->sizes[l + 1], l ? POSITIVE : ALL};
        if (l == 0 && b->repeated) {
            Product once = p;
            p.start = once.y = from(s.common, first, 0), once.inner = b->repeated;
            if (b->first == 0) multiply(&once);
            p.x = from(p.x, 0, once.inner), p.w = from(p.w, once.inner, 0), p.inner -= once.inner;
        }
        (l ? multiply_hidden : multiply)(&p);
        for (int64_t r = first; net->layer_norm && r < end; r += 4)
            normalise((float *[])FOUR(Z, r, end), least(4, end - r), net->sizes[l + 1]);
    }
    const float *offsets = bias(&s, net->parameters, s.last);
    for (int64_t r = first; r < end; r += 4)
        for (int64_t j = 0; j < s.outputs; j++) {
            Quad found = dots((float *[])FOUR(Z, r, end), POSITIVE, s.head + j * s.width, s.width);
            for (int i = 0; i < least(4, end - r); i++)
                s.output[(r + i) * s.outputs + j] = found[i] + offsets[j];
        }
#undef Z
}

/* The gradients of some rows' hidden values, and of their inputs. */
static void backward_rows(const void *work, int64_t task) {
    const Block *b = work;
    const Network *net = b->net;
    Share s = share_of(b, task);
    int64_t first = b->rows * s.slice / b->slices, end = b->rows * (s.slice + 1) / b->slices;
    /* Where the least of several members counts, most rows have no gradient, and are left out. */
    int64_t kept[BLOCK], rows = 0;
    for (int64_t r = first; r < end; r++) {
        kept[rows] = r;
        rows += b->gradients || s.outputs > 1 || s.output[r] != 0;
    }
    Matrix z, here = from(layer_of(b, s.spare, s.last - 1), first, 0);
#define Z(r) from(z, kept[r], 0).at
#define HERE(r) from(here, r, 0).at
    if (s.outputs > 1)
        multiply(&(Product){here, NOTHING, {s.output + first * s.outputs, s.outputs, 1},
                           {s.head, s.width, 1}, rows, s.outputs, s.width, ALL});
    for (int64_t l = s.last - 1;; l--) {
        int64_t size = net->sizes[l + 1];
        z = layer_of(b, s.values, l);
        int fresh = l == s.last - 1 && s.outputs == 1;
        for (int64_t r = 0; (fresh || !net->layer_norm) && r < rows; r++) {
            float *row = HERE(r), *value = Z(r), *source = fresh ? s.head : row;
            float factor = fresh ? s.output[kept[r]] : 1;
            EACH_VECTOR(k, size)
                VECTOR(row + k) = gated(VECTOR(source + k) * factor, VECTOR(value + k));
        }
        for (int64_t r = 0; net->layer_norm && r < rows; r += 4)
            through_normalise((float *[])FOUR(HERE, r, rows), (float *[])FOUR(Z, r, rows),
                              least(4, rows - r), size);
        if (l == 0) break;
        Matrix below = from(layer_of(b, s.spare, l - 1), first, 0);
        multiply_hidden(&(Product){below, NOTHING, here, turned(weight(&s, net->parameters, l)),
                                   rows, size, net->sizes[l], net->layer_norm ? ALL : NONZERO});
        here = below;
    }
    Matrix w = weight(&s, net->parameters, 0);
    for (int64_t r = 0; b->input_gradients && r < rows; r += 4)
        for (int64_t j = 0; j < net->sizes[0]; j++) {
            Quad found = dots((float *[])FOUR(HERE, r, rows), ALL, from(w, j, 0).at, net->sizes[1]);
            for (int i = 0; i < least(4, rows - r); i++) {
                int64_t row = s.member * net->rows + b->first + kept[r + i];
                b->input_gradients[row * net->sizes[0] + j] = found[i];
            }
        }
#undef Z
#undef HERE
}

/* Adds the block's share to some columns of each parameter's gradient. */
static void backward_columns(const void *work, int64_t task) {
    const Block *b = work;
    const Network *net = b->net;
    Share s = share_of(b, task);
    for (int64_t l = 0; l <= s.last; l++) {
        int64_t tiles = (l < s.last ? net->sizes[l + 1] : s.width) / TILE;
        int64_t first = tiles * s.slice / b->slices * TILE;
        Product p = {.inner = b->rows, .columns = tiles * (s.slice + 1) / b->slices * TILE - first};
        if (l < s.last) {
            p.y = weight(&s, b->gradients, l), p.rows = net->sizes[l];
            p.x = turned(input_of(b, &s, l)), p.of_x = l ? POSITIVE : ALL;
            p.w = layer_of(b, s.spare, l), p.sums = bias(&s, b->gradients, l) + first;
        } else {
            p.y = (Matrix){s.head_gradient, s.width, 1}, p.rows = s.outputs;
            p.x = (Matrix){s.output, 1, s.outputs};
            p.w = input_of(b, &s, l), p.of_w = POSITIVE;
        }
        p.y = from(p.y, 0, first), p.w = from(p.w, 0, first);
        if (l == 0 && b->repeated) {
            Product once = {p.y, NOTHING, p.x, from(s.common, 0, first), b->repeated, BLOCK, p.columns};
            for (int64_t r = 0; r < BLOCK; r++) {
                float *sum = from(once.w, r, 0).at, *row = from(p.w, r, 0).at;
                if (b->first == 0) memcpy(sum, row, p.columns * sizeof(float));
                else EACH_VECTOR(k, p.columns) VECTOR(sum + k) += VECTOR(row + k);
            }
            if (b->first + BLOCK == net->rows) multiply(&once);
            p.y = from(p.y, once.rows, 0), p.x = from(p.x, once.rows, 0), p.rows -= once.rows;
        }
        p.start = b->first ? p.y : NOTHING;
        (l && l < s.last ? multiply_hidden : multiply)(&p);
    }
    float *offsets = bias(&s, b->gradients, s.last);
    for (int64_t j = 0; s.slice == 0 && j < s.outputs; j++) {
        float sum = offsets[j];
        for (int64_t r = 0; r < b->rows; r++) sum += s.output[r * s.outputs + j];
        offsets[j] = sum;
    }
}

/* CQL scores many actions in each of a batch's states, whose products are then needed only once. */
static int64_t repeated_inputs(const Network *net) {
    int64_t inputs = net->sizes[0], same = net->rows > BLOCK && net->rows % BLOCK == 0 ? inputs - 1 : 0;
    for (int64_t r = BLOCK; same && r < net->rows; r++)
        while (memcmp(net->input + r * inputs, net->input + r % BLOCK * inputs, same * sizeof(float)))
            same--;
    return same;
}

static int each_block(Block b, Task *for_rows) {
    const Network *net = b.net;
    int64_t threads = net->rows < TILE ? 1 : threads_now(net->threads);
    char *memory = malloc(least(threads, net->members) * scratch_floats(net) * sizeof(float) + 64);
    if (!memory) return 0;
    b.repeated = repeated_inputs(net);
    b.scratch = (float *)(memory + 64 - (uintptr_t)memory % 64);
    for (; b.first_member < net->members; b.first_member += b.members) {
        b.members = least(threads, net->members - b.first_member), b.slices = threads / b.members;
        for (int64_t m = b.first = 0; m < b.members; m++) {
            Share s = share_of(&b, m * b.slices);
            transpose(s.head, weight(&s, net->parameters, s.last).at, s.width, s.outputs);
        }
        for (; b.first < net->rows; b.first += BLOCK) {
            b.rows = least(BLOCK, net->rows - b.first);
            in_parallel(for_rows, &b, b.members * b.slices);
            if (b.gradients) in_parallel(backward_columns, &b, b.members * b.slices);
        }
        for (int64_t m = b.first = 0; b.gradients && m < b.members; m++) {
            Share s = share_of(&b, m * b.slices);
            transpose(weight(&s, b.gradients, s.last).at, s.head_gradient, s.outputs, s.width);
        }
    }
    free(memory);
    return 1;
}

int forward(const Network *net, float *output) {
    return each_block((Block){net, .outputs = output}, forward_rows);
}

/* Writes the gradients that are not NULL: the parameters', laid out as they are, or the input's.
 * That has room for each member's, and the first holds their sum. There is at least one row. */
int backward(const Network *net, float *output_gradient, float *const *gradients,
             float *input_gradients) {
    int64_t inputs = net->rows * net->sizes[0];
    for (int64_t l = 0; gradients && l < net->layers; l++)
        memset(gradients[2 * l + 1], 0, net->members * net->sizes[l + 1] * sizeof(float));
    if (input_gradients) memset(input_gradients, 0, net->members * inputs * sizeof(float));
    Block b = {net, .outputs = output_gradient, gradients, input_gradients};
    if (!each_block(b, backward_rows)) return 0;
    for (int64_t m = 1; input_gradients && m < net->members; m++)
        for (int64_t i = 0; i < inputs; i++) input_gradients[i] += input_gradients[m * inputs + i];
    return 1;
}
