/* Prints digests of what the sparse kernel computes, so that two processors can be compared. */
#include <stdio.h>

#include "sparse_mlp.c"

static uint32_t state = 1;

static float *drawn(int64_t count) {
    float *numbers = malloc(count * sizeof(float));
    for (int64_t i = 0; i < count; i++)
        numbers[i] = (int32_t)(state = state * 1664525 + 1013904223) / 1e10f;
    return numbers;
}

static uint64_t mixed(uint64_t digest, const float *numbers, int64_t count) {
    for (int64_t i = 0; i < count * 4; i++)
        digest = (digest ^ ((const unsigned char *)numbers)[i]) * 1099511628211u;
    return digest;
}

int main(void) {
    enum { MEMBERS = 2, ROWS = 259, INPUTS = 7 };
    for (int64_t form = 0; form < 4; form++) {
        int64_t sizes[] = {INPUTS, 128, 64, form % 2 ? 7 : 1}, counts[6];
        int64_t outputs = MEMBERS * ROWS * sizes[3];
        Network *net = malloc(sizeof *net + 6 * sizeof(float *));
        *net = (Network){1 + form, MEMBERS, ROWS, 3, form / 2, sizes, drawn(ROWS * INPUTS),
                         drawn(MEMBERS * ROWS * (192 + 2 * PAD))};
        float *gradients[6], *output = drawn(outputs), *inputs = drawn(MEMBERS * ROWS * INPUTS);
        for (int i = 0; i < 6; i++) {
            counts[i] = MEMBERS * (i % 2 ? 1 : sizes[i / 2]) * sizes[i / 2 + 1];
            net->parameters[i] = drawn(counts[i]), gradients[i] = drawn(counts[i]);
        }
        if (!forward(net, output) || !backward(net, output, gradients, inputs)) return 1;
        uint64_t digest = mixed(mixed(0, output, outputs), inputs, ROWS * INPUTS);
        for (int i = 0; i < 6; i++) digest = mixed(digest, gradients[i], counts[i]);
        printf("%llx\n", (unsigned long long)digest);
    }
}
