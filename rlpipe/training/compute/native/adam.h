/* Adam with torch's default constants, on a list of tensors. */
#pragma once
#include <math.h>

#include "threads.h"
#include "vectors.h"

typedef struct {
    int64_t threads, count, tensors;
    struct { int64_t size; float *weights, *gradient, *mean, *square; } each[];
} Group;

typedef struct {
    const Group *group;
    float rate, correction;
} Step;

/* A dead unit's moments would decay into subnormal numbers, which many processors are slow at. */
INLINE float flushed(float x) { return fabsf(x) < 1e-34f ? 0 : x; }

static void adam_slice(const void *work, int64_t slice) {
    Step step = *(const Step *)work;
    const Group *group = step.group;
    for (int64_t t = 0; t < group->tensors; t++) {
        float *restrict weights = group->each[t].weights, *restrict gradient = group->each[t].gradient;
        float *restrict mean = group->each[t].mean, *restrict square = group->each[t].square;
        int64_t size = group->each[t].size, end = size * (slice + 1) / group->threads;
#pragma omp simd
        for (int64_t i = size * slice / group->threads; i < end; i++) {
            float g = gradient[i], m = flushed(mean[i] + 0.1f * (g - mean[i]));
            float v = flushed(0.999f * square[i] + 0.001f * g * g);
            weights[i] -= step.rate * m / (sqrtf(v) * step.correction + 1e-8f);
            mean[i] = m, square[i] = v;
        }
    }
}

void adam(const Group *group, double rate) {
    Step step = {group, rate / (1 - pow(0.9, group->count)), 1 / sqrt(1 - pow(0.999, group->count))};
    in_parallel(adam_slice, &step, group->threads);
}
