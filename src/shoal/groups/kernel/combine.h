/* Element-wise arithmetic over the replicas' contributions. Every vector width gives the same
 * bits, since each element is reduced in rank order. */
#include "arithmetic.h"
#include "channel.h"

/* shared.py numbers these the same way. */
enum dtype { F32, F64, F16, BF16, I8, I16, I32, I64, U8, BOOL, DTYPE_COUNT };
enum op { SUM, MEAN, MIN, MAX, OP_COUNT };

#define SAME(x) (x)
#define ADD(a, b) ((a) + (b))
#define LOWER(a, b) ((b) < (a) || (b) != (b) ? (b) : (a)) /* NaN wins, as in torch.minimum. */
#define HIGHER(a, b) ((b) > (a) || (b) != (b) ? (b) : (a))
#define WHOLE(x, n) (x)
#define DIVIDED(x, n) ((x) / (n))

enum { BLOCK = 512 }; /* Elements reduced at a time: the partial results stay in the L1 cache. */

/* Elements are stored as T and reduced as WIDE, so 16-bit floats are rounded only once. */
#define COMBINER(name, T, WIDE, LOAD, STORE, OP, FINISH)                                          \
    VECTORISED static void name(void *out_, void *copy_, const char *const *sources, int n,       \
                                size_t bytes) {                                                   \
        T *out = out_, *copy = copy_;                                                             \
        const T *first = (const T *)sources[0], *last = (const T *)sources[n - 1];                \
        size_t count = bytes / sizeof(T);                                                         \
        if (n == 2) {                                                                             \
            INDEPENDENT for (size_t i = 0; i < count; i++) {                                      \
                WIDE a = LOAD(first[i]), b = LOAD(last[i]);                                       \
                out[i] = copy[i] = STORE(FINISH(OP(a, b), 2));                                    \
            }                                                                                     \
            return;                                                                               \
        }                                                                                         \
        for (size_t start = 0; start < count; start += BLOCK) {                                   \
            size_t length = count - start < BLOCK ? count - start : BLOCK;                        \
            WIDE partial[BLOCK];                                                                  \
            for (size_t i = 0; i < length; i++) partial[i] = LOAD(first[start + i]);              \
            for (int source = 1; source < n; source++) {                                          \
                const T *next = (const T *)sources[source] + start;                               \
                for (size_t i = 0; i < length; i++) {                                             \
                    WIDE b = LOAD(next[i]);                                                       \
                    partial[i] = OP(partial[i], b);                                               \
                }                                                                                 \
            }                                                                                     \
            INDEPENDENT for (size_t i = 0; i < length; i++)                                       \
                out[start + i] = copy[start + i] = STORE(FINISH(partial[i], n));                  \
        }                                                                                         \
    }

#define FLOATING(name, T, WIDE, LOAD, STORE)                                                      \
    COMBINER(name##_sum, T, WIDE, LOAD, STORE, ADD, WHOLE)                                        \
    COMBINER(name##_mean, T, WIDE, LOAD, STORE, ADD, DIVIDED)                                     \
    COMBINER(name##_min, T, WIDE, LOAD, STORE, LOWER, WHOLE)                                      \
    COMBINER(name##_max, T, WIDE, LOAD, STORE, HIGHER, WHOLE)

/* Sums are unsigned, because they wrap around and signed overflow is undefined. */
#define INTEGRAL(name, T, UNSIGNED)                                                               \
    COMBINER(name##_sum, UNSIGNED, UNSIGNED, SAME, SAME, ADD, WHOLE)                              \
    COMBINER(name##_min, T, T, SAME, SAME, LOWER, WHOLE)                                          \
    COMBINER(name##_max, T, T, SAME, SAME, HIGHER, WHOLE)

FLOATING(f32, float, float, SAME, SAME)
FLOATING(f64, double, double, SAME, SAME)
FLOATING(f16, uint16_t, float, from_f16, to_f16)
FLOATING(bf16, uint16_t, float, from_bf16, to_bf16)
INTEGRAL(i8, int8_t, uint8_t)
INTEGRAL(i16, int16_t, uint16_t)
INTEGRAL(i32, int32_t, uint32_t)
INTEGRAL(i64, int64_t, uint64_t)
INTEGRAL(u8, uint8_t, uint8_t)

/* NULL where the operation means nothing, as for the mean of integers. */
static combine_fn *const COMBINERS[DTYPE_COUNT][OP_COUNT] = {
    [F32] = {f32_sum, f32_mean, f32_min, f32_max},
    [F64] = {f64_sum, f64_mean, f64_min, f64_max},
    [F16] = {f16_sum, f16_mean, f16_min, f16_max},
    [BF16] = {bf16_sum, bf16_mean, bf16_min, bf16_max},
    [I8] = {i8_sum, NULL, i8_min, i8_max},
    [I16] = {i16_sum, NULL, i16_min, i16_max},
    [I32] = {i32_sum, NULL, i32_min, i32_max},
    [I64] = {i64_sum, NULL, i64_min, i64_max},
    [U8] = {u8_sum, NULL, u8_min, u8_max},
    [BOOL] = {u8_max, NULL, u8_min, u8_max}, /* Adding booleans is "or", as in torch. */
};
