/* The Python face of a channel; _kernel.pyi documents it. Stable ABI, and no link to torch. */
#include "tensors.h"

#include <linux/memfd.h>
#include <pthread.h>
#include <structmember.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PLANS = 64 };

static unsigned forks; /* Rises in each forked child, so that a channel can tell it was forked. */

static void count_fork(void) { forks++; }

/* What `plan` said of one operation on one form of tensor. */
struct plan {
    uint64_t form, key;
    PyObject *op, *call;
    combine_fn *combine;
};

typedef struct {
    PyObject_HEAD
    struct channel channel;
    Py_buffer region;
    PyObject *on_wait, *on_mismatch, *plan, *call;
    struct plan plans[PLANS];
    PyObject *changing;    /* The tensors of the collective under way, if it was given any. */
    PyThreadState *thread; /* Set while a collective runs without the GIL. */
    unsigned forks;
    bool busy, left;
} Channel;

static Channel *owner_of(struct channel *channel) {
    return (Channel *)((char *)channel - offsetof(Channel, channel));
}

/* Bump the tensors' versions and release the GIL, hidden in the latency of the first round. */
static void after_announcing(struct channel *channel) {
    Channel *self = owner_of(channel);
    if (self->changing && !tensors_mark_changed(self->changing)) PyErr_WriteUnraisable(NULL);
    self->thread = PyEval_SaveThread();
}

static bool keep_waiting(struct channel *channel, double seconds_waited) {
    Channel *self = owner_of(channel);
    PyEval_RestoreThread(self->thread);
    PyObject *result = NULL;
    if (PyErr_CheckSignals() == 0)
        result = PyObject_CallFunction(self->on_wait, "d", self->left ? -1.0 : seconds_waited);
    bool go_on = result != NULL;
    Py_XDECREF(result);
    self->thread = PyEval_SaveThread();
    return go_on;
}

/* Tell the other ranks, and let go of the region unless another thread is still using it. */
static void leave(Channel *self) {
    self->left = true;
    if (!self->channel.region || self->forks != forks) return; /* A forked child is no rank. */
    channel_leave(&self->channel);
    if (self->busy) return;
    self->channel.region = NULL;
    PyBuffer_Release(&self->region);
}

/* A collective must follow, and then `finish`. */
static bool enter(Channel *self, PyObject *changing) {
    bool is_forked = self->forks != forks;
    if (self->busy && !is_forked) {
        PyErr_SetString(PyExc_RuntimeError, "Two collectives overlap on one replica. Call them "
                                            "from one thread, and not from a signal handler.");
        return false;
    }
    if (self->left || is_forked) {
        Py_XDECREF(PyObject_CallFunction(self->on_wait, "d", -1.0));
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, "The channel is closed.");
        return false;
    }
    self->busy = true;
    self->changing = changing;
    self->channel.after_announcing = after_announcing;
    return true;
}

/* True if all agreed, False on a mismatch, or NULL with the exception that ended the wait. */
static PyObject *finish(Channel *self, enum outcome outcome) {
    PyEval_RestoreThread(self->thread);
    self->busy = false;
    if (outcome != ABANDONED) return PyBool_FromLong(outcome == DONE);
    leave(self);
    return NULL;
}

static PyObject *Channel_all_gather(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "expected key and payload");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    char *payload;
    Py_ssize_t length;
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(args[1], &payload, &length) < 0) return NULL;
    if (length > PAYLOAD_BYTES) return PyErr_Format(PyExc_ValueError, "the payload is too long");
    if (!enter(self, NULL)) return NULL;
    PyObject *agreed = finish(self, channel_all_gather(&self->channel, key, payload, length));
    if (!agreed) return NULL;
    Py_DECREF(agreed);
    if (agreed == Py_False) Py_RETURN_NONE;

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

/* The combiner, or NULL with an exception. `key` is changed to cover which one it is. */
static combine_fn *choose_combiner(long dtype, long op, uint64_t *key) {
    combine_fn *combine = combiner(dtype, op);
    if (!combine) PyErr_Format(PyExc_ValueError, "no op %ld for dtype %ld", op, dtype);
    else *key += dtype * OP_COUNT + op + 1;
    return combine;
}

static PyObject *reduce_by(__typeof__(channel_reduce) *collective, Channel *self,
                           PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 3 || nargs % 2 != 1)
        return PyErr_Format(PyExc_TypeError, "expected key, dtype, op and pairs");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    long dtype = PyLong_AsLong(args[1]), op = PyLong_AsLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    combine_fn *combine = choose_combiner(dtype, op, &key);
    if (!combine) return NULL;

    size_t count = (nargs - 3) / 2;
    struct segment *segments = read_segments(self, args + 3, count, false);
    PyObject *agreed = NULL;
    if (segments && enter(self, NULL))
        agreed = finish(self, collective(&self->channel, key, segments, count, combine));
    PyMem_Free(segments);
    return agreed;
}

static PyObject *Channel_reduce(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    return reduce_by(channel_reduce, self, args, nargs);
}

static PyObject *Channel_reduce_scatter(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 7 || PyLong_AsSize_t(args[4]) * self->channel.size != PyLong_AsSize_t(args[6]))
        return PyErr_Format(PyExc_ValueError, "expected an output, and as much for each rank");
    return reduce_by(channel_reduce_scatter, self, args, nargs);
}

static PyObject *Channel_broadcast(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs % 3 != 1) return PyErr_Format(PyExc_TypeError, "expected key and triples");
    uint64_t key = PyLong_AsUnsignedLongLong(args[0]);
    if (PyErr_Occurred()) return NULL;

    size_t count = nargs / 3;
    struct segment *segments = read_segments(self, args + 1, count, true);
    PyObject *agreed = NULL;
    if (segments && enter(self, NULL))
        agreed = finish(self, channel_broadcast(&self->channel, ~key, segments, count));
    PyMem_Free(segments);
    return agreed;
}

/* ---- Collectives on tensors ---- */

static void replace(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = Py_NewRef(value);
    Py_XDECREF(old);
}

/* True, or NULL with an exception. */
static PyObject *reduce_tensors(Channel *self, const struct plan *plan, PyObject *tensors,
                                const struct segment *segments, size_t count) {
    if (!enter(self, tensors)) return NULL;
    struct channel *c = &self->channel;
    PyObject *agreed = finish(self, channel_reduce(c, plan->key, segments, count, plan->combine));
    if (agreed != Py_False) return agreed;
    Py_DECREF(agreed);
    Py_XDECREF(PyObject_CallNoArgs(self->on_mismatch));
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, "The calls differ.");
    return NULL;
}

static struct plan *find_plan(Channel *self, PyObject *object, struct tensor *tensor, PyObject *op) {
    struct plan *plan = &self->plans[hash_combine(tensor->form, (uintptr_t)op) % PLANS];
    if (plan->op == op && plan->form == tensor->form) return plan;

    PyObject *answer = PyObject_CallFunctionObjArgs(self->plan, object, op, NULL), *call;
    unsigned long long given;
    long code;
    combine_fn *combine = NULL;
    if (answer && PyArg_ParseTuple(answer, "OKl", &call, &given, &code)) {
        uint64_t key = given;
        if ((combine = choose_combiner(tensor->dtype, code, &key))) {
            plan->form = tensor->form, plan->key = key, plan->combine = combine;
            replace(&plan->op, op);
            replace(&plan->call, call);
        }
    }
    Py_XDECREF(answer);
    return combine ? plan : NULL;
}

static PyObject *Channel_try_all_reduce(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2) return PyErr_Format(PyExc_TypeError, "expected tensor and op");
    struct tensor tensor;
    if (!tensors_read(args[0], &tensor)) Py_RETURN_FALSE;
    struct plan *plan = find_plan(self, args[0], &tensor, args[1]);
    PyObject *tensors = plan ? PyTuple_Pack(1, args[0]) : NULL;
    if (!tensors) return NULL;
    replace(&self->call, plan->call);
    PyObject *result = reduce_tensors(self, plan, tensors, &tensor.memory, 1);
    Py_DECREF(tensors);
    return result;
}

static PyObject *Channel_try_reduce(Channel *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 3) return PyErr_Format(PyExc_TypeError, "expected key, op and a list of tensors");
    struct plan plan = {.key = PyLong_AsUnsignedLongLong(args[0])};
    long op = PyLong_AsLong(args[1]);
    Py_ssize_t count = PyList_Size(args[2]), read = 0;
    if (PyErr_Occurred()) return NULL;
    struct segment *segments = PyMem_Calloc(2 * count + 1, sizeof *segments);
    if (!segments) return PyErr_NoMemory();

    struct segment *spares = segments + count;
    enum dtype dtype = DTYPE_COUNT;
    for (struct tensor tensor; read < count; read++) {
        if (!tensors_read(PyList_GetItem(args[2], read), &tensor)) break;
        if (read > 0 && tensor.dtype != dtype) break;
        segments[read] = spares[read] = tensor.memory, dtype = tensor.dtype;
    }
    PyObject *result = NULL;
    if (count == 0 || read < count || tensors_overlap(spares, count)) result = Py_NewRef(Py_False);
    else if ((plan.combine = choose_combiner(dtype, op, &plan.key)))
        result = reduce_tensors(self, &plan, args[2], segments, count);
    PyMem_Free(segments);
    return result;
}

/* ---- The rest ---- */

static PyObject *ranks_where(Channel *self, bool (*test)(const struct channel *, int), bool value) {
    PyObject *ranks = PyList_New(0);
    for (int rank = 0; ranks && self->channel.region && rank < self->channel.size; rank++) {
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
    leave(self);
    Py_RETURN_NONE;
}

static PyObject *Channel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Channel *self = (Channel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    struct channel *c = &self->channel;
    PyObject *on_wait, *on_mismatch = Py_None, *plan = Py_None;
    double spin_seconds;
    if (PyArg_ParseTuple(args, "w*iidO|OO", &self->region, &c->rank, &c->size, &spin_seconds,
                         &on_wait, &on_mismatch, &plan)) {
        if (c->size >= 2 && c->size <= MAX_RANKS && c->rank >= 0 && c->rank < c->size &&
            (size_t)self->region.len >= region_bytes(c->size)) {
            c->region = self->region.buf;
            c->spin_ns = spin_seconds * 1e9;
            c->keep_waiting = keep_waiting;
            self->forks = forks;
            self->on_wait = Py_NewRef(on_wait);
            self->on_mismatch = Py_NewRef(on_mismatch);
            self->plan = Py_NewRef(plan);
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
    Py_XDECREF(self->on_mismatch);
    Py_XDECREF(self->plan);
    Py_XDECREF(self->call);
    for (int i = 0; i < PLANS; i++) {
        Py_XDECREF(self->plans[i].op);
        Py_XDECREF(self->plans[i].call);
    }
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *module_region_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    return PyArg_ParseTuple(args, "i", &size) ? PyLong_FromSize_t(region_bytes(size)) : NULL;
}

/* By number, since the C library has had a function for it only since glibc 2.27. */
static PyObject *module_memfd_create(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    long descriptor = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))Channel_##name, flags, NULL}

static PyMethodDef methods[] = {
    METHOD(all_gather, METH_FASTCALL),     METHOD(reduce, METH_FASTCALL),
    METHOD(broadcast, METH_FASTCALL),      METHOD(try_reduce, METH_FASTCALL),
    METHOD(try_all_reduce, METH_FASTCALL), METHOD(missing, METH_NOARGS),
    METHOD(departed, METH_NOARGS),         METHOD(leave, METH_NOARGS),
    METHOD(reduce_scatter, METH_FASTCALL),
    {0},
};

static PyMemberDef members[] = {
    {"call", T_OBJECT, offsetof(Channel, call), 0, NULL},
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
    {"memfd_create", module_memfd_create, METH_VARARGS, NULL},
    {"checksum", (PyCFunction)(void (*)(void))tensors_checksum, METH_FASTCALL, NULL},
    {"configure", tensors_configure, METH_VARARGS, NULL},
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
