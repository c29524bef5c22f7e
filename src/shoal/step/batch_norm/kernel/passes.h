/* The two passes over a batch from which BatchNorm is made, forward and backward.
 *
 * Both compute in double precision, whatever the elements' type, and subtract a centre from each
 * value before all else. So nothing cancels when the mean dwarfs the spread.
 */
#ifndef SHOAL_PASSES_H
#define SHOAL_PASSES_H

#include <stdbool.h>
#include <stddef.h>

enum element { FLOAT32, FLOAT64, FLOAT16, BFLOAT16 };

/* Contiguous arrays of [rows][channels][plane] elements. With channels last, each pixel is a row. */
struct batch {
    int element;
    ptrdiff_t rows, channels, plane;
    int threads;      /* The most that a pass may use. */
    const void *x;    /* The layer's input. */
    const void *grad; /* The gradient of its output; in a forward, NULL. */
};

/* A number for each channel. */
struct coefficients {
    double *centre, *slope, *offset, *grad_slope;
};

/* Each channel's first value. There must be one. */
void first_values(const struct batch *, double *values);

/* With d = x - centre: each channel's sum of d, and then each one's sum of d * d. Given `grad`, the
 * sums of grad and of grad * d. False if memory ran out. */
bool sum_channels(const struct batch *, double *centre, double *sums);

/* out = (x - centre) * slope + offset, plus grad * grad_slope if there is a `grad`. */
void map_channels(const struct batch *, struct coefficients, void *out);

#endif
