/* The Python face of a channel; _kernel.pyi documents it. Stable ABI, and no link to torch. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "channel.h"

typedef struct {
    PyObject_HEAD
    struct channel channel;
    Py_buffer region;
    PyObject *on_wait;
    PyThreadState *thread; /* Set while a collective runs without the GIL. */
    bool busy, left;
} Channel;

static bool keep_waiting(struct channel *channel, double seconds_waited) {
    Channel *self = (Channel *)((char *)channel - offsetof(Channel, channel));
    PyEval_RestoreThread(self->thread);
    PyObject *result = NULL;
    if (PyErr_CheckSignals() == 0) result = PyObject_CallFunction(self->on_wait, "d", seconds_waited);
    bool go_on = result != NULL;
    Py_XDECREF(result);
    self->thread = PyEval_SaveThread();
    return go_on;
}

static bool enter(Channel *self) {
    if (self->busy) {
        PyErr_SetString(PyExc_RuntimeError, "Two collectives overlap on one replica. Call them "
                                            "from one thread, and not from a signal handler.");
        return false;
    }
    if (self->left) {
        Py_XDECREF(PyObject_CallFunction(self->on_wait, "d", -1.0));
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, "The channel is closed.");
        return false;
    }
    self->busy = true;
    self->thread = PyEval_SaveThread();
    return true;
}

/* True if all agreed, False on a mismatch, or NULL with the exception that ended the wait. */
static PyObject *finish(Channel *self, enum outcome outcome) {
    PyEval_RestoreThread(self->thread);
    self->busy = false;
    if (outcome != ABANDONED) return PyBool_FromLong(outcome == DONE);
    self->left = true;
    channel_leave(&self->channel);
    return NULL;
}

static PyObject *Channel_meet(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "expected key and note");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    char *note;
    Py_ssize_t length;
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(args[1], &note, &length) < 0) return NULL;
    if (length > NOTE_BYTES) return PyErr_Format(PyExc_ValueError, "the note is too long");
    if (!enter(self)) return NULL;
    PyObject *agreed = finish(self, channel_meet(&self->channel, key, note, length));
    if (!agreed) return NULL;
    Py_DECREF(agreed);
    if (agreed == Py_False) Py_RETURN_NONE;

    PyObject *notes = PyList_New(self->channel.size);
    for (int rank = 0; notes && rank < self->channel.size; rank++) {
        size_t bytes;
        const char *data = channel_note(&self->channel, rank, &bytes);
        PyObject *item = PyBytes_FromStringAndSize(data, bytes);
        if (item) PyList_SetItem(notes, rank, item);
        else Py_CLEAR(notes);
    }
    return notes;
}

/* Read `count` segments from integers: address, bytes and, if `rooted`, root. */
static struct segment *read_segments(Channel *self, PyObject *const *numbers, size_t count,
                                     bool rooted) {
    struct segment *segments = PyMem_Calloc(count, sizeof *segments);
    if (!segments) return (struct segment *)PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        segments[i].data = PyLong_AsVoidPtr(*numbers++);
        segments[i].bytes = PyLong_AsSize_t(*numbers++);
        long root = rooted ? PyLong_AsLong(*numbers++) : 0;
        if (root < 0 || root >= self->channel.size || (segments[i].bytes && !segments[i].data))
            PyErr_SetString(PyExc_ValueError, "a segment has no memory, or no such root");
        segments[i].root = root;
    }
    if (!PyErr_Occurred()) return segments;
    PyMem_Free(segments);
    return NULL;
}

static PyObject *Channel_reduce(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 3 || nargs % 2 != 1)
        return PyErr_Format(PyExc_TypeError, "expected key, dtype, op and pairs");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    long dtype = PyLong_AsLong(args[1]), op = PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    combine_fn *combine = combiner(dtype, op);
    if (!combine) return PyErr_Format(PyExc_ValueError, "no op %ld for dtype %ld", op, dtype);
    key += dtype * OP_COUNT + op + 1;

    size_t count = (nargs - 3) / 2;
    struct segment *segments = read_segments(self, args + 3, count, false);
    PyObject *agreed = NULL;
    if (segments && enter(self))
        agreed = finish(self, channel_reduce(&self->channel, key, segments, count, combine));
    PyMem_Free(segments);
    return agreed;
}

static PyObject *Channel_spread(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs % 3 != 1) return PyErr_Format(PyExc_TypeError, "expected key and triples");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    if (PyErr_Occurred()) return NULL;

    size_t count = nargs / 3;
    struct segment *segments = read_segments(self, args + 1, count, true);
    PyObject *agreed = NULL;
    if (segments && enter(self))
        agreed = finish(self, channel_spread(&self->channel, ~key, segments, count));
    PyMem_Free(segments);
    return agreed;
}

static PyObject *ranks_where(Channel *self, bool (*test)(const struct channel *, int), bool value) {
    PyObject *ranks = PyList_New(0);
    for (int rank = 0; ranks && rank < self->channel.size; rank++) {
        if (test(&self->channel, rank) != value) continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(ranks, number) < 0) Py_CLEAR(ranks);
        Py_XDECREF(number);
    }
    return ranks;
}

static PyObject *Channel_missing(Channel *self, PyObject *Py_UNUSED(args)) {
    return ranks_where(self, channel_arrived, false);
}

static PyObject *Channel_departed(Channel *self, PyObject *Py_UNUSED(args)) {
    return ranks_where(self, channel_left, true);
}

static PyObject *Channel_leave(Channel *self, PyObject *Py_UNUSED(args)) {
    self->left = true;
    channel_leave(&self->channel);
    Py_RETURN_NONE;
}

static PyObject *Channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    struct channel *c = &self->channel;
    PyObject *on_wait;
    double spin_seconds;
    if (PyArg_ParseTuple(args, "w*iidO", &self->region, &c->rank, &c->size, &spin_seconds, &on_wait)) {
        if (c->size >= 2 && c->size <= MAX_RANKS && c->rank >= 0 && c->rank < c->size &&
            (size_t)self->region.len >= region_bytes(c->size)) {
            c->region = self->region.buf;
            c->spin_ns = spin_seconds * 1e9;
            c->keep_waiting = keep_waiting;
            self->on_wait = Py_NewRef(on_wait);
            return (PyObject *)self;
        }
        PyErr_SetString(PyExc_ValueError, "the rank, size and region do not fit together");
    }
    Py_DECREF(self);
    return NULL;
}

static void Channel_dealloc(Channel *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyBuffer_Release(&self->region);
    Py_XDECREF(self->on_wait);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *module_region_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    return PyArg_ParseTuple(args, "i", &size) ? PyLong_FromSize_t(region_bytes(size)) : NULL;
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))Channel_##name, flags, NULL}

static PyMethodDef methods[] = {
    METHOD(meet, METH_FASTCALL),   METHOD(reduce, METH_FASTCALL), METHOD(spread, METH_FASTCALL),
    METHOD(missing, METH_NOARGS),  METHOD(departed, METH_NOARGS), METHOD(leave, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Channel_new}, {Py_tp_dealloc, Channel_dealloc}, {Py_tp_methods, methods}, {0},
};

static PyType_Spec spec = {
    "shoal.groups._kernel.Channel", sizeof(Channel), 0, Py_TPFLAGS_DEFAULT, slots,
};

static PyMethodDef functions[] = {{"region_bytes", module_region_bytes, METH_VARARGS, NULL}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition), *type = PyType_FromSpec(&spec);
    if (!module || !type || PyModule_AddObjectRef(module, "Channel", type) < 0 ||
        PyModule_AddIntMacro(module, NOTE_BYTES) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
