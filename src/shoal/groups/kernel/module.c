/* The Python face of a channel; _kernel.pyi documents it. Stable ABI, and no link to torch. */
#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <structmember.h>

#include "combine.h"
#include "tensors.h"

enum { PLANS = 64, STRETCH_BYTES = 512 };
enum collective { REDUCE, REDUCE_SCATTER, BROADCAST }; /* shared.py numbers these the same way. */

static unsigned forks; /* Rises in each forked child, so that a channel can tell it was forked. */

static void count_fork(void) { forks++; }

/* What the owner's `_plan` said of one operation on one form of tensor. */
struct plan {
    uint64_t form;
    PyObject *call;
    int op;
};

typedef struct {
    PyObject_HEAD
    struct channel channel;
    Py_buffer region;
    PyObject *owner;
    struct plan plans[PLANS];
    PyObject *call;        /* Of the collective under way, if there is one. */
    PyObject *changing;    /* Its tensors, if it was given any. */
    PyThreadState *thread; /* Set while it runs without the GIL. */
    unsigned forks;
    bool left;
} Channel;

static Channel *face_of(struct channel *channel) {
    return (Channel *)((char *)channel - offsetof(Channel, channel));
}

/* Bump the tensors' versions and release the GIL, hidden in the latency of the first round. */
static void after_announcing(struct channel *channel) {
    Channel *self = face_of(channel);
    if (self->changing && gives(NULL, torch.mark_changed, self->changing))
        PyErr_WriteUnraisable(NULL);
    self->thread = PyEval_SaveThread();
}

/* Have a method of the owner raise an error about `call`. Returns NULL. */
static PyObject *raise_by(Channel *self, const char *method, PyObject *call) {
    Py_XDECREF(PyObject_CallMethod(self->owner, method, "(O)", call));
    return NULL;
}

static bool keep_waiting(struct channel *channel, double seconds_waited) {
    Channel *self = face_of(channel);
    PyEval_RestoreThread(self->thread);
    if (self->left) raise_by(self, "_on_closed", self->call);
    else if (PyErr_CheckSignals() == 0)
        Py_XDECREF(PyObject_CallMethod(self->owner, "_on_wait", "Od", self->call, seconds_waited));
    bool go_on = !PyErr_Occurred();
    self->thread = PyEval_SaveThread();
    return go_on;
}

/* Tell the other ranks, and let go of the region unless another thread is still using it. */
static PyObject *Channel_leave(Channel *self, PyObject *Py_UNUSED(args)) {
    self->left = true;
    if (!self->channel.region || self->forks != forks) Py_RETURN_NONE; /* A child is no rank. */
    channel_leave(&self->channel);
    if (self->call) Py_RETURN_NONE;
    self->channel.region = NULL;
    PyBuffer_Release(&self->region);
    Py_RETURN_NONE;
}

/* Read the call's key. A collective must follow, and then `finish`; unless this raises. */
static bool enter(Channel *self, PyObject *call, PyObject *changing, uint64_t *key) {
    if (self->left || self->forks != forks) return raise_by(self, "_on_closed", call);
    if (self->call)
        return PyErr_Format(PyExc_RuntimeError, "Two collectives overlap on one replica. Call them "
                                                "from one thread, and not from a signal handler.");
    PyObject *number = PyTuple_GetItem(call, 0);
    *key = number ? PyLong_AsUnsignedLongLongMask(number) : UINT64_MAX;
    if (*key == UINT64_MAX && PyErr_Occurred()) return false;
    self->call = call;
    self->changing = changing;
    self->channel.after_announcing = after_announcing;
    return true;
}

/* If it returns ABANDONED, the exception that ended the wait is set. */
static enum outcome finish(Channel *self, enum outcome outcome) {
    PyEval_RestoreThread(self->thread);
    self->call = NULL;
    if (outcome == ABANDONED) Py_DECREF(Channel_leave(self, NULL));
    return outcome;
}

static PyObject *Channel_all_gather(Channel *self, PyObject *args) {
    PyObject *call;
    const char *payload;
    Py_ssize_t length;
    uint64_t key;
    if (!PyArg_ParseTuple(args, "Oy#", &call, &payload, &length)) return NULL;
    if (length > PAYLOAD_BYTES) return PyErr_Format(PyExc_ValueError, "the payload is too long");
    if (!enter(self, call, NULL, &key)) return NULL;
    enum outcome outcome = finish(self, channel_all_gather(&self->channel, key, payload, length));
    if (outcome != DONE) return outcome == MISMATCH ? Py_NewRef(Py_None) : NULL;

    PyObject *payloads = PyList_New(self->channel.size);
    for (int rank = 0; payloads && self->channel.region && rank < self->channel.size; rank++) {
        size_t bytes;
        const char *data = channel_payload(&self->channel, rank, &bytes);
        PyObject *item = PyBytes_FromStringAndSize(data, bytes);
        if (item) PyList_SetItem(payloads, rank, item);
        else Py_CLEAR(payloads);
    }
    return payloads;
}

/* Every collective on memory comes through here. Returns True, or NULL with an exception. */
static PyObject *run(Channel *self, PyObject *call, enum collective kind, unsigned dtype,
                     unsigned op, const struct segment *segments, size_t count, PyObject *tensors) {
    struct channel *c = &self->channel;
    struct operands of = {.segments = segments, .count = count};
    if (dtype >= DTYPE_COUNT || op >= OP_COUNT || !(of.combine = COMBINERS[dtype][op]))
        return PyErr_Format(PyExc_ValueError, "no op %u for dtype %u", op, dtype);
    if (!enter(self, call, tensors, &of.key)) return NULL;
    /* Ranks that differ in any of these would run different rounds, so the key covers them. */
    of.key = hash_combine(of.key, (kind * DTYPE_COUNT + dtype) * OP_COUNT + op);
    for (size_t i = 0; i < count; i++)
        of.key = hash_combine(of.key, segments[i].bytes * MAX_RANKS + segments[i].root);
    enum outcome outcome = kind == REDUCE      ? channel_reduce(c, of)
                           : kind == BROADCAST ? channel_broadcast(c, of)
                                               : channel_reduce_scatter(c, of);
    if (finish(self, outcome) == DONE) Py_RETURN_TRUE;
    return outcome == MISMATCH ? raise_by(self, "_mismatch", call) : NULL;
}

static PyObject *Channel_run(Channel *self, PyObject *args) {
    PyObject *call;
    const struct segment *segments;
    Py_ssize_t bytes;
    unsigned kind, dtype = 0, op = 0;
    if (!PyArg_ParseTuple(args, "OIy#|II", &call, &kind, &segments, &bytes, &dtype, &op))
        return NULL;
    size_t count = bytes / sizeof *segments, size = self->channel.size;
    for (size_t i = 0; i < count; i++)
        if (segments[i].root >= size || (segments[i].bytes && !segments[i].data))
            return PyErr_Format(PyExc_ValueError, "a segment has no memory, or no such root");
    if (kind != REDUCE && kind != BROADCAST &&
        (count != 2 || segments[0].bytes * size != segments[1].bytes))
        return PyErr_Format(PyExc_ValueError, "expected an output, and as much for each rank");
    return run(self, call, kind, dtype, op, segments, count, NULL);
}

static PyObject *Channel_try_all_reduce(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "expected tensor and op");
    struct tensor tensor;
    if (!PyUnicode_CheckExact(args[1]) || !read_tensor(args[0], &tensor)) Py_RETURN_FALSE;
    uint64_t form = hash_combine(tensor.form, PyObject_Hash(args[1]));
    struct plan *kept = &self->plans[form % PLANS], plan = *kept;
    if (!plan.call || plan.form != form) {
        PyObject *answer = PyObject_CallMethod(self->owner, "_plan", "OO", args[0], args[1]);
        if (!answer || !PyArg_ParseTuple(answer, "Oi", &plan.call, &plan.op)) return NULL;
        Py_XDECREF(kept->call);
        *kept = (struct plan){form, Py_NewRef(plan.call), plan.op};
        Py_DECREF(answer);
    }
    PyObject *tensors = PyTuple_Pack(1, args[0]);
    if (!tensors) return NULL;
    Py_INCREF(plan.call); /* A callback may make calls that replace the plan. */
    PyObject *done = run(self, plan.call, REDUCE, tensor.dtype, plan.op, &tensor.memory, 1, tensors);
    Py_DECREF(plan.call);
    Py_DECREF(tensors);
    return done;
}

static PyObject *Channel_try_reduce(Channel *self, PyObject *args) {
    PyObject *call, *tensors;
    unsigned op;
    if (!PyArg_ParseTuple(args, "OO!I", &call, &PyList_Type, &tensors, &op)) return NULL;
    size_t count = PyList_Size(tensors), read = 0;
    struct segment *segments = PyMem_Calloc(2 * count + 1, sizeof *segments);
    if (!segments) return PyErr_NoMemory();

    struct segment *sorted = segments + count;
    enum dtype dtype = DTYPE_COUNT;
    for (struct tensor tensor; read < count; read++) {
        if (!read_tensor(PyList_GetItem(tensors, read), &tensor)) break;
        if (read > 0 && tensor.dtype != dtype) break;
        segments[read] = sorted[read] = tensor.memory, dtype = tensor.dtype;
    }
    PyObject *done = count == 0 || read < count || overlap(sorted, count)
                         ? Py_NewRef(Py_False)
                         : run(self, call, REDUCE, dtype, op, segments, count, tensors);
    PyMem_Free(segments);
    return done;
}

static PyObject *Channel_states(Channel *self, PyObject *Py_UNUSED(args)) {
    char states[MAX_RANKS];
    int size = self->channel.region ? self->channel.size : 0;
    for (int rank = 0; rank < size; rank++) states[rank] = channel_state(&self->channel, rank);
    return PyUnicode_FromStringAndSize(states, size);
}

static PyObject *Channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    struct channel *c = &self->channel;
    PyObject *owner;
    if (PyArg_ParseTuple(args, "w*iiLO", &self->region, &c->rank, &c->size, &c->spin_ns, &owner)) {
        if (c->size >= 2 && c->size <= MAX_RANKS && c->rank >= 0 && c->rank < c->size &&
            (size_t)self->region.len >= region_bytes(c->size)) {
            c->region = self->region.buf;
            c->keep_waiting = keep_waiting;
            self->forks = forks;
            self->owner = Py_NewRef(owner);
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
    Py_XDECREF(self->owner);
    for (int i = 0; i < PLANS; i++) Py_XDECREF(self->plans[i].call);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *module_region_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    return PyArg_ParseTuple(args, "i", &size) ? PyLong_FromSize_t(region_bytes(size)) : NULL;
}

/* The first byte is zero, and each equals the next. The C library's `memcmp` is vectorised. */
static bool is_zero(const char *data, size_t bytes) {
    return !data[0] && !memcmp(data, data + 1, bytes - 1);
}

static PyObject *flag_nonzero_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer memory, flags;
    if (!PyArg_ParseTuple(args, "y*w*", &memory, &flags)) return NULL;
    const char *data = memory.buf;
    size_t rows = flags.len, width = rows ? memory.len / rows : 0;
    Py_BEGIN_ALLOW_THREADS
    /* Narrow rows are first tested several at a time, since a call costs more than their bytes. */
    for (size_t row = 0, end; width && row < rows; row = end) {
        end = row + STRETCH_BYTES / width + 1 < rows ? row + STRETCH_BYTES / width + 1 : rows;
        if (is_zero(data + row * width, (end - row) * width)) continue;
        for (; row < end; row++) ((bool *)flags.buf)[row] = !is_zero(data + row * width, width);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&memory);
    PyBuffer_Release(&flags);
    Py_RETURN_NONE;
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))Channel_##name, flags, NULL}

static PyMethodDef methods[] = {
    METHOD(all_gather, METH_VARARGS), METHOD(run, METH_VARARGS),
    METHOD(try_reduce, METH_VARARGS), METHOD(try_all_reduce, METH_FASTCALL),
    METHOD(states, METH_NOARGS),      METHOD(leave, METH_NOARGS),
    {0},
};

static PyMemberDef members[] = {
    {"round", T_ULONGLONG, offsetof(Channel, channel.round), READONLY, NULL},
    {"waited_ns", T_LONGLONG, offsetof(Channel, channel.waited_ns), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Channel_new}, {Py_tp_dealloc, Channel_dealloc}, {Py_tp_methods, methods},
    {Py_tp_members, members}, {0},
};

static PyType_Spec spec = {
    "shoal.groups._kernel.Channel", sizeof(Channel), 0, Py_TPFLAGS_DEFAULT, slots,
};

static PyMethodDef functions[] = {
    {"region_bytes", module_region_bytes, METH_VARARGS, NULL},
    {"flag_nonzero_rows", flag_nonzero_rows, METH_VARARGS, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    if (pthread_atfork(NULL, NULL, count_fork) != 0) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition), *type = PyType_FromSpec(&spec);
    if (!module || !type || PyModule_AddObjectRef(module, "Channel", type) < 0 ||
        PyModule_AddIntMacro(module, PAYLOAD_BYTES) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
