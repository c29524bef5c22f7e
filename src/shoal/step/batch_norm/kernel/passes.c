#include "passes.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "../../../groups/kernel/arithmetic.h"

enum {
    LONG_PLANE = 64,      /* From this length on, a plane is worth a vector loop of its own. */
    TILE = 512,           /* Columns at a time: their sums and coefficients stay in the L1 cache. */
    ROWS_AT_ONCE = 4,     /* These share each load and store of a sum. */
    LEAST_PART = 1 << 15, /* Fewer elements are not worth waking a thread for. */
};

/* A pass sums, or else it maps to `out`. It is cut into parts, one a thread. */
struct pass {
    struct batch batch;
    struct coefficients by;
    double *sums; /* [parts][2][channels] */
    void *out;
    int parts;
    atomic_int next_part;
};

struct part {
    ptrdiff_t row, end_row, channel, end_channel;
    double *sums, *products;
};

/* The loops are written once. Each is inlined with a constant `kind`, whose branches then vanish. */
struct kind {
    enum element element;
    bool has_grad, maps;
};

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

INLINE double load(enum element element, const void *array, ptrdiff_t i) {
    switch (element) {
    case FLOAT32: return ((const float *)array)[i];
    case FLOAT64: return ((const double *)array)[i];
    case FLOAT16: return from_f16(((const uint16_t *)array)[i]);
    default: return from_bf16(((const uint16_t *)array)[i]);
    }
}

INLINE void store(enum element element, void *array, ptrdiff_t i, double value) {
    switch (element) {
    case FLOAT32: ((float *)array)[i] = value; break;
    case FLOAT64: ((double *)array)[i] = value; break;
    case FLOAT16: ((uint16_t *)array)[i] = to_f16(value); break;
    default: ((uint16_t *)array)[i] = to_bf16(value);
    }
}

struct arrays {
    const void *x, *grad;
    void *out;
};

INLINE double centred(struct kind kind, struct arrays arrays, ptrdiff_t i, double centre) {
    return load(kind.element, arrays.x, i) - centre;
}

/* Map element `i`, if the pass does that. Returns what a pass that sums would add up. */
INLINE double visit(struct kind kind, struct arrays arrays, ptrdiff_t i, double centre,
                    double slope, double offset, double grad_slope) {
    double x = centred(kind, arrays, i, centre), value = x * slope + offset;
    double factor = kind.has_grad ? load(kind.element, arrays.grad, i) : x;
    if (kind.has_grad) value += factor * grad_slope;
    if (kind.maps) store(kind.element, arrays.out, i, value);
    return factor;
}

/* ---- Long planes: a vector holds neighbours in one channel ---- */

INLINE void visit_planes(struct kind kind, const struct pass *pass, struct part part) {
    struct arrays arrays = {pass->batch.x, pass->batch.grad, pass->out};
    ptrdiff_t channels = pass->batch.channels, plane = pass->batch.plane;
    for (ptrdiff_t row = part.row; row < part.end_row; row++) {
        for (ptrdiff_t c = part.channel; c < part.end_channel; c++) {
            ptrdiff_t start = (row * channels + c) * plane;
            double centre = pass->by.centre[c], slope = kind.maps ? pass->by.slope[c] : 0;
            double offset = kind.maps ? pass->by.offset[c] : 0;
            double grad_slope = kind.maps && kind.has_grad ? pass->by.grad_slope[c] : 0;
            double sum = 0, product = 0;
#pragma omp simd reduction(+ : sum, product)
            for (ptrdiff_t i = start; i < start + plane; i++) {
                double factor = visit(kind, arrays, i, centre, slope, offset, grad_slope);
                if (!kind.maps) sum += factor, product += factor * centred(kind, arrays, i, centre);
            }
            if (!kind.maps) part.sums[c] += sum, part.products[c] += product;
        }
    }
}

/* ---- Short planes: a vector holds neighbouring columns, each with its own coefficients ---- */

struct tile {
    double centre[TILE], slope[TILE], offset[TILE], grad_slope[TILE], sums[TILE], products[TILE];
};

/* Give each of a channel's columns its value. */
VECTORISED static void repeat(double *columns, const double *values, ptrdiff_t channels,
                              ptrdiff_t plane) {
    if (plane == 1) memcpy(columns, values, channels * sizeof *values);
    else
        for (ptrdiff_t c = 0; c < channels; c++)
            for (ptrdiff_t i = 0; i < plane; i++) *columns++ = values[c];
}

VECTORISED static void add_up(double *totals, const double *columns, ptrdiff_t channels,
                              ptrdiff_t plane) {
    for (ptrdiff_t i = 0; i < plane; i++)
        for (ptrdiff_t c = 0; c < channels; c++) totals[c] += columns[c * plane + i];
}

INLINE void visit_rows(struct kind kind, struct arrays arrays, struct tile *tile, ptrdiff_t start,
                       ptrdiff_t width, ptrdiff_t stride, int rows) {
    INDEPENDENT for (ptrdiff_t i = 0; i < width; i++) {
        double centre = tile->centre[i], slope = kind.maps ? tile->slope[i] : 0;
        double offset = kind.maps ? tile->offset[i] : 0;
        double grad_slope = kind.maps && kind.has_grad ? tile->grad_slope[i] : 0;
        double sum = kind.maps ? 0 : tile->sums[i], product = kind.maps ? 0 : tile->products[i];
#pragma GCC unroll 4
        for (int row = 0; row < rows; row++) {
            ptrdiff_t at = start + row * stride + i;
            double factor = visit(kind, arrays, at, centre, slope, offset, grad_slope);
            if (!kind.maps) sum += factor, product += factor * centred(kind, arrays, at, centre);
        }
        if (!kind.maps) tile->sums[i] = sum, tile->products[i] = product;
    }
}

INLINE void visit_columns(struct kind kind, const struct pass *pass, struct part part) {
    struct arrays arrays = {pass->batch.x, pass->batch.grad, pass->out};
    ptrdiff_t plane = pass->batch.plane, stride = pass->batch.channels * plane;
    struct tile tile __attribute__((aligned(64)));
    for (ptrdiff_t c = part.channel; c < part.end_channel; c += TILE / plane) {
        ptrdiff_t channels = smaller(TILE / plane, part.end_channel - c), width = channels * plane;
        repeat(tile.centre, pass->by.centre + c, channels, plane);
        if (kind.maps) {
            repeat(tile.slope, pass->by.slope + c, channels, plane);
            repeat(tile.offset, pass->by.offset + c, channels, plane);
            if (kind.has_grad) repeat(tile.grad_slope, pass->by.grad_slope + c, channels, plane);
        } else {
            for (ptrdiff_t i = 0; i < width; i++) tile.sums[i] = tile.products[i] = 0;
        }
        ptrdiff_t row = part.row;
        for (; !kind.maps && row + ROWS_AT_ONCE <= part.end_row; row += ROWS_AT_ONCE)
            visit_rows(kind, arrays, &tile, row * stride + c * plane, width, stride, ROWS_AT_ONCE);
        for (; row < part.end_row; row++)
            visit_rows(kind, arrays, &tile, row * stride + c * plane, width, stride, 1);
        if (!kind.maps) {
            add_up(part.sums + c, tile.sums, channels, plane);
            add_up(part.products + c, tile.products, channels, plane);
        }
    }
}

/* ---- From a pass to its loops ---- */

INLINE void visit_kind(struct kind kind, const struct pass *pass, struct part part) {
    if (pass->batch.plane >= LONG_PLANE) visit_planes(kind, pass, part);
    else visit_columns(kind, pass, part);
}

typedef void visitor(const struct pass *, struct part);

/* A function for each kind, as one that held them all would take far longer to compile. */
#define VISITOR(name, ...)                                                                        \
    VECTORISED static void name(const struct pass *pass, struct part part) {                      \
        visit_kind((struct kind){__VA_ARGS__}, pass, part);                                       \
    }

#define VISITORS(name, element)                                                                   \
    VISITOR(name##_sum, element, false, false)                                                    \
    VISITOR(name##_map, element, false, true)                                                     \
    VISITOR(name##_sum_grad, element, true, false)                                                \
    VISITOR(name##_map_grad, element, true, true)                                                 \
    static visitor *const name[] = {name##_sum, name##_map, name##_sum_grad, name##_map_grad};

VISITORS(float32, FLOAT32)
VISITORS(float64, FLOAT64)
VISITORS(float16, FLOAT16)
VISITORS(bfloat16, BFLOAT16)

static void visit_part(const struct pass *pass, struct part part) {
    static visitor *const *const by_element[] = {float32, float64, float16, bfloat16};
    by_element[pass->batch.element][2 * !!pass->batch.grad + !!pass->out](pass, part);
}

/* ---- Threads ---- */

/* OpenMP's entry point, as torch has loaded it, so that passes run on torch's own threads. A pool
 * of ours would compete with those, which poll between operators. NULL if torch has no OpenMP. */
extern void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags)
    __attribute__((weak, visibility("default")));

static int count_parts(const struct batch *batch) {
    ptrdiff_t elements = batch->rows * batch->channels * batch->plane;
    ptrdiff_t parts = smaller(batch->threads, elements / LEAST_PART);
    return GOMP_parallel && parts > 1 ? parts : 1;
}

static struct part part_of(const struct pass *pass, int index) {
    ptrdiff_t rows = pass->batch.rows, channels = pass->batch.channels;
    struct part part = {0, rows, 0, channels, NULL, NULL};
    /* Rows are best, as torch's operators give each thread the same ones. A few divide unevenly. */
    if (rows % pass->parts == 0 || rows >= channels) {
        part.row = rows * index / pass->parts;
        part.end_row = rows * (index + 1) / pass->parts;
    } else {
        part.channel = channels * index / pass->parts;
        part.end_channel = channels * (index + 1) / pass->parts;
    }
    if (pass->sums) {
        part.sums = pass->sums + 2 * channels * index;
        part.products = part.sums + channels;
    }
    return part;
}

static void take_parts(void *shared) {
    struct pass *pass = shared;
    for (int index; (index = atomic_fetch_add(&pass->next_part, 1)) < pass->parts;)
        visit_part(pass, part_of(pass, index));
}

static void run(struct pass *pass) {
    if (!pass->batch.rows || !pass->batch.plane) return;
    /* All threads, even for fewer parts: OpenMP ends those that a team leaves out. */
    if (pass->parts > 1) GOMP_parallel(take_parts, pass, pass->batch.threads, 0);
    else take_parts(pass);
}

void first_values(const struct batch *batch, double *values) {
    for (ptrdiff_t c = 0; c < batch->channels; c++)
        values[c] = load(batch->element, batch->x, c * batch->plane);
}

bool sum_channels(const struct batch *batch, double *centre, double *sums) {
    struct pass pass = {*batch, {.centre = centre}, .parts = count_parts(batch)};
    ptrdiff_t length = 2 * batch->channels;
    /* Each part has its own, added in order, so that the result does not depend on timing. */
    if (!(pass.sums = calloc(pass.parts * length + 1, sizeof *sums))) return false;
    run(&pass);
    memcpy(sums, pass.sums, length * sizeof *sums);
    for (int part = 1; part < pass.parts; part++)
        for (ptrdiff_t i = 0; i < length; i++) sums[i] += pass.sums[part * length + i];
    free(pass.sums);
    return true;
}

void map_channels(const struct batch *batch, struct coefficients by, void *out) {
    run(&(struct pass){*batch, by, .out = out, .parts = count_parts(batch)});
}
