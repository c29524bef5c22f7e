/* Looking into tensors without calling Python, through DLPack's table of C functions.
 * That is a stable interface, so the kernel is still not linked to torch. A part of module.c. */
#include <stdlib.h>

struct tensor {
    struct segment memory;
    enum dtype dtype;
    uint64_t form; /* A hash of the dtype and shape. */
};

/* As much of DLPack 1.x as is used here. */
enum { DL_CPU = 1 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

struct dl_tensor {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_functions {
    uint32_t major, minor;
    void *previous, *allocate, *to_managed, *from_managed;
    int (*view)(PyObject *, struct dl_tensor *);
};

static struct {
    const struct dl_functions *dlpack;
    PyObject *tensor_type, *parameter_type, *is_negated, *mark_changed;
} torch;

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOOOO", &capsule, &torch.tensor_type, &torch.parameter_type,
                          &torch.is_negated, &torch.mark_changed))
        return NULL;
    Py_INCREF(args); /* They are needed for as long as the process lives. */
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const struct dl_functions *dlpack = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (dlpack->major == 1 && dlpack->view) torch.dlpack = dlpack;
    }
    Py_RETURN_NONE;
}

static enum dtype dtype_of(const struct dl_tensor *view) {
    int bits = view->lanes == 1 ? view->bits : 0;
    switch (view->code) {
    case DL_FLOAT: return bits == 32 ? F32 : bits == 64 ? F64 : bits == 16 ? F16 : DTYPE_COUNT;
    case DL_BFLOAT: return bits == 16 ? BF16 : DTYPE_COUNT;
    case DL_INT:
        return bits == 8 ? I8 : bits == 16 ? I16 : bits == 32 ? I32 : bits == 64 ? I64 : DTYPE_COUNT;
    case DL_UINT: return bits == 8 ? U8 : DTYPE_COUNT;
    case DL_BOOL: return BOOL;
    default: return DTYPE_COUNT;
    }
}

/* Call one of torch's functions, and say whether it gave `expected`. */
static bool gives(PyObject *expected, PyObject *function, PyObject *argument) {
    PyObject *answer = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(answer);
    return answer == expected;
}

/* False, with no exception, unless `object` is a plain CPU tensor whose elements are consecutive. */
static bool read_tensor(PyObject *object, struct tensor *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    struct dl_tensor view;
    if (!torch.dlpack || (type != torch.tensor_type && type != torch.parameter_type)) return false;
    /* torch can put off a negation, and DLPack does not show that it has. */
    if (!gives(Py_False, torch.is_negated, object) || torch.dlpack->view(object, &view) != 0) {
        PyErr_Clear();
        return false;
    }
    tensor->dtype = dtype_of(&view);
    tensor->form = hash_combine(UINT64_MAX, tensor->dtype);
    if (view.device_type != DL_CPU || !view.data || tensor->dtype == DTYPE_COUNT) return false;

    int64_t elements = 1;
    for (int axis = view.ndim - 1; axis >= 0; axis--) {
        if (view.strides && view.shape[axis] != 1 && view.strides[axis] != elements) return false;
        elements *= view.shape[axis];
        tensor->form = hash_combine(tensor->form, view.shape[axis]);
    }
    tensor->memory = (struct segment){view.data + view.byte_offset, elements * (view.bits / 8), 0};
    return elements > 0;
}

static int by_address(const void *a, const void *b) {
    const struct segment *one = a, *other = b;
    return (one->data > other->data) - (one->data < other->data);
}

/* Whether any two share memory. This sorts them. */
static bool overlap(struct segment *segments, size_t count) {
    qsort(segments, count, sizeof *segments, by_address);
    for (size_t i = 1; i < count; i++)
        if (segments[i - 1].data + segments[i - 1].bytes > segments[i].data) return true;
    return false;
}
