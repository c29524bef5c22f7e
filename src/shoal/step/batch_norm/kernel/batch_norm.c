/* BatchNorm's arithmetic before and after each exchange; _batch_norm.pyi documents it, and
 * plain.py has the same formulas in torch. Stable ABI, and no link to torch. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <math.h>
#include <string.h>

#include "passes.h"

static PyObject *data_ptr;

/* A converter for `PyArg_ParseTuple`: a tensor's address, or NULL for None. */
static int address(PyObject *tensor, void **result) {
    *result = NULL;
    if (tensor == Py_None) return 1;
    PyObject *number = PyObject_CallMethodObjArgs(tensor, data_ptr, NULL);
    if (number) *result = PyLong_AsVoidPtr(number);
    Py_XDECREF(number);
    return !PyErr_Occurred();
}

#define TENSOR(pointer) address, &(pointer)
#define FORM(b) &(b).element, &(b).rows, &(b).channels, &(b).plane, &(b).threads

/* Room for four numbers a channel, to be freed through `centre`. False with an exception. */
static bool begin(const struct batch *batch, bool is_backward, struct coefficients *by) {
    ptrdiff_t channels = batch->channels;
    bool is_empty = !(batch->rows && channels && batch->plane);
    if (!is_empty && (!batch->x || (is_backward && !batch->grad))) {
        PyErr_SetString(PyExc_ValueError, "BatchNorm was given a tensor that has no memory.");
        return false;
    }
    double *room = PyMem_Calloc(4 * channels, sizeof *room);
    if (!room) return PyErr_NoMemory();
    *by = (struct coefficients){room, room + channels, room + 2 * channels, room + 3 * channels};
    return true;
}

/* Parameters and statistics are float64 if the batch is, and otherwise float32. */
static inline double get(bool is_wide, const void *vector, ptrdiff_t c, double if_absent) {
    return !vector ? if_absent : is_wide ? ((const double *)vector)[c] : ((const float *)vector)[c];
}

static inline void set(bool is_wide, void *vector, ptrdiff_t c, double value) {
    if (is_wide) ((double *)vector)[c] = value;
    else ((float *)vector)[c] = value;
}

static void move_towards(bool is_wide, void *running, const double *targets, ptrdiff_t channels,
                         double scale, double momentum) {
    for (ptrdiff_t c = 0; running && c < channels; c++) {
        double kept = get(is_wide, running, c, 0) * (1 - momentum);
        set(is_wide, running, c, kept + targets[c] * scale * momentum);
    }
}

static PyObject *own_statistics(PyObject *Py_UNUSED(module), PyObject *args) {
    struct batch batch = {0};
    struct coefficients by;
    double *table;
    int rank, size, is_counted;
    if (!PyArg_ParseTuple(args, "(innni)O&O&iip", FORM(batch), TENSOR(batch.x), TENSOR(table),
                          &rank, &size, &is_counted) ||
        !begin(&batch, false, &by))
        return NULL;
    ptrdiff_t channels = batch.channels, width = 1 + 2 * channels;
    double *row = table + rank * width, *means = row + 1, *variances = means + channels;
    bool has_memory = true;
    memset(table, 0, size * width * sizeof *table);
    if (is_counted) {
        Py_BEGIN_ALLOW_THREADS
        /* Any of a channel's values is near enough to its mean to serve as the centre. */
        first_values(&batch, by.centre);
        has_memory = sum_channels(&batch, by.centre, means);
        Py_END_ALLOW_THREADS
        double count = row[0] = batch.rows * batch.plane;
        for (ptrdiff_t c = 0; c < channels; c++) {
            double shift = means[c] / count, variance = variances[c] / count - shift * shift;
            means[c] = by.centre[c] + shift;
            variances[c] = variance < 0 ? 0 : variance;
        }
    }
    PyMem_Free(by.centre);
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* Add the whole batch's means and variances to zeros. Returns its number of values a channel. */
static double merge(const double *table, int size, ptrdiff_t channels, double *means,
                    double *variances) {
    ptrdiff_t width = 1 + 2 * channels;
    const double *end = table + size * width;
    double count = 0;
    for (const double *row = table; row < end; row += width) count += row[0];
    for (const double *row = table; count && row < end; row += width) {
        double part = row[0] / count;
        for (ptrdiff_t c = 0; c < channels; c++) means[c] += part * row[1 + c];
    }
    for (const double *row = table; count && row < end; row += width) {
        double part = row[0] / count;
        for (ptrdiff_t c = 0; c < channels; c++) {
            double gap = row[1 + c] - means[c];
            variances[c] += part * (row[1 + channels + c] + gap * gap);
        }
    }
    return count;
}

static PyObject *normalise(PyObject *Py_UNUSED(module), PyObject *args) {
    struct batch batch = {0};
    struct coefficients by;
    void *table, *weight, *bias, *running_mean, *running_var, *out, *mean, *invstd;
    double momentum, eps;
    int size;
    if (!PyArg_ParseTuple(args, "(innni)O&O&iO&O&(O&O&)ddO&O&O&", FORM(batch), TENSOR(batch.x),
                          TENSOR(table), &size, TENSOR(weight), TENSOR(bias), TENSOR(running_mean),
                          TENSOR(running_var), &momentum, &eps, TENSOR(out), TENSOR(mean),
                          TENSOR(invstd)) ||
        !begin(&batch, false, &by))
        return NULL;
    bool is_wide = batch.element == FLOAT64;
    ptrdiff_t channels = batch.channels;
    double *variances = by.grad_slope; /* A forward has no other use for it. */
    double count = merge(table, size, channels, by.centre, variances);
    if (count > 1) {
        move_towards(is_wide, running_mean, by.centre, channels, 1, momentum);
        move_towards(is_wide, running_var, variances, channels, count / (count - 1), momentum);
    }
    for (ptrdiff_t c = 0; c < channels; c++) by.slope[c] = 1 / sqrt(variances[c] + eps);
    for (ptrdiff_t c = 0; c < channels; c++) {
        set(is_wide, mean, c, by.centre[c]);
        set(is_wide, invstd, c, by.slope[c]);
        by.slope[c] *= get(is_wide, weight, c, 1);
        by.offset[c] = get(is_wide, bias, c, 0);
    }
    Py_BEGIN_ALLOW_THREADS
    map_channels(&batch, by, out);
    Py_END_ALLOW_THREADS
    PyMem_Free(by.centre);
    return PyLong_FromDouble(count);
}

static PyObject *own_gradients(PyObject *Py_UNUSED(module), PyObject *args) {
    struct batch batch = {0};
    struct coefficients by;
    void *weight, *mean, *invstd, *grad_weight, *grad_bias;
    double *sums;
    if (!PyArg_ParseTuple(args, "(innni)O&O&O&O&O&O&O&O&", FORM(batch), TENSOR(batch.x),
                          TENSOR(batch.grad), TENSOR(weight), TENSOR(mean), TENSOR(invstd),
                          TENSOR(sums), TENSOR(grad_weight), TENSOR(grad_bias)) ||
        !begin(&batch, true, &by))
        return NULL;
    bool is_wide = batch.element == FLOAT64, has_memory;
    ptrdiff_t channels = batch.channels;
    for (ptrdiff_t c = 0; c < channels; c++) by.centre[c] = get(is_wide, mean, c, 0);
    Py_BEGIN_ALLOW_THREADS
    has_memory = sum_channels(&batch, by.centre, sums);
    Py_END_ALLOW_THREADS
    for (ptrdiff_t c = 0; c < channels; c++) {
        double scale = get(is_wide, invstd, c, 1), gain = get(is_wide, weight, c, 1);
        set(is_wide, grad_bias, c, sums[c]);
        set(is_wide, grad_weight, c, sums[channels + c] * scale);
        sums[c] *= -scale * gain;
        sums[channels + c] *= gain;
    }
    PyMem_Free(by.centre);
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *input_gradient(PyObject *Py_UNUSED(module), PyObject *args) {
    struct batch batch = {0};
    struct coefficients by;
    void *weight, *mean, *invstd, *out;
    double *sums, influence;
    if (!PyArg_ParseTuple(args, "(innni)O&O&O&O&O&O&dO&", FORM(batch), TENSOR(batch.x),
                          TENSOR(batch.grad), TENSOR(weight), TENSOR(mean), TENSOR(invstd),
                          TENSOR(sums), &influence, TENSOR(out)) ||
        !begin(&batch, true, &by))
        return NULL;
    bool is_wide = batch.element == FLOAT64;
    for (ptrdiff_t c = 0; c < batch.channels; c++) {
        double scale = get(is_wide, invstd, c, 1);
        by.centre[c] = get(is_wide, mean, c, 0);
        by.offset[c] = sums[c] * influence;
        by.slope[c] = -sums[batch.channels + c] * influence * scale * scale * scale;
        by.grad_slope[c] = scale * get(is_wide, weight, c, 1);
    }
    Py_BEGIN_ALLOW_THREADS
    map_channels(&batch, by, out);
    Py_END_ALLOW_THREADS
    PyMem_Free(by.centre);
    Py_RETURN_NONE;
}

#define FUNCTION(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(own_statistics), FUNCTION(normalise), FUNCTION(own_gradients),
    FUNCTION(input_gradient), {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_batch_norm", .m_methods = functions,
};

PyMODINIT_FUNC PyInit__batch_norm(void) {
    data_ptr = PyUnicode_InternFromString("data_ptr");
    return data_ptr ? PyModule_Create(&definition) : NULL;
}
