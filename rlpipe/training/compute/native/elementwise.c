/* Runs a list of entry-by-entry operations on strided tensors. Each has one right result in
 * floating point, so it gives the bits that torch gives. program.py writes the lists.
 */
#include <stdint.h>

enum { COPY, ADD, MUL, DIV, MIN, MAX, LESS, EQUAL, WHERE, FROM_BOOL, FROM_LONG, TO_BOOL, TO_LONG };

typedef struct {
    char *at;
    int64_t strides[3]; /* in bytes */
} Operand;

typedef struct {
    int64_t operation, shape[3];
    Operand out, a, b, c;
} Instruction;

#define ROW(x) (s.x.at + i * s.x.strides[0] + j * s.x.strides[1])
#define ENTRIES(Out, In, value, out_step, a_step, b_step, c_step) \
    _Pragma("omp simd") for (int64_t k = 0; k < s.shape[2]; k++) { \
        In a = *(In *)(as + k * (a_step)); \
        float b = *(float *)(bs + k * (b_step)), c = *(float *)(cs + k * (c_step)); \
        (void)b, (void)c; \
        *(Out *)(out + k * (out_step)) = value; \
    }
#define STRIDED(Out, In, value) \
    ENTRIES(Out, In, value, s.out.strides[2], s.a.strides[2], s.b.strides[2], s.c.strides[2])
#define ROWS(loop) \
    for (int64_t i = 0; i < s.shape[0]; i++) \
        for (int64_t j = 0; j < s.shape[1]; j++) { \
            char *out = ROW(out), *as = ROW(a), *bs = ROW(b), *cs = ROW(c); \
            loop \
        } \
    break
/* Constant strides let the compiler use vectors. */
#define FLOATS(value) \
    ROWS(if (dense && s.b.strides[2] == 4) { ENTRIES(float, float, value, 4, 4, 4, 0) } \
         else if (dense && s.b.strides[2] == 0) { ENTRIES(float, float, value, 4, 4, 0, 0) } \
         else STRIDED(float, float, value))

void run(const Instruction *instructions, uint64_t bytes) {
    for (uint64_t n = 0; n < bytes / sizeof(Instruction); n++) {
        const Instruction s = instructions[n];
        int dense = s.out.strides[2] == 4 && s.a.strides[2] == 4;
        switch (s.operation) {
        case COPY: FLOATS(a);
        case ADD: FLOATS(a + b);
        case MUL: FLOATS(a * b);
        case DIV: FLOATS(a / b);
        case MIN: FLOATS(((b < a) | (b != b)) ? b : a);
        case MAX: FLOATS(((b > a) | (b != b)) ? b : a);
        case LESS: FLOATS(a < b ? 1.0f : 0.0f);
        case EQUAL: FLOATS(a == b ? 1.0f : 0.0f);
        case WHERE: ROWS(STRIDED(float, float, a ? b : c));
        case FROM_BOOL: ROWS(STRIDED(float, _Bool, a));
        case FROM_LONG: ROWS(STRIDED(float, int64_t, a));
        case TO_BOOL: ROWS(STRIDED(_Bool, float, a));
        case TO_LONG: ROWS(STRIDED(int64_t, float, a));
        }
    }
}
