/* Element-wise arithmetic over the replicas' contributions. */
#ifndef SHOAL_COMBINE_H
#define SHOAL_COMBINE_H

#include <stddef.h>

/* shared.py numbers these the same way. */
enum dtype { F32, F64, F16, BF16, I8, I16, I32, I64, U8, BOOL, DTYPE_COUNT };
enum op { SUM, MEAN, MIN, MAX, OP_COUNT };

/* Reduce `n >= 2` arrays of `bytes` bytes, first to last, into both `out` and `copy`.
 * `out` may be one of the sources, and `copy` may be `out`. */
typedef void combine_fn(void *out, void *copy, const char *const *sources, int n, size_t bytes);

/* NULL where the operation means nothing, as for the mean of integers. */
combine_fn *combiner(unsigned dtype, unsigned op);

#endif
