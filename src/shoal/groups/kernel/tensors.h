/* Looking into tensors without calling Python, through DLPack's table of C functions.
 * That is a stable interface, so the kernel is still not linked to torch. */
#ifndef SHOAL_TENSORS_H
#define SHOAL_TENSORS_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "channel.h"

struct tensor {
    struct segment memory;
    enum dtype dtype;
    uint64_t form; /* A hash of the dtype and shape. */
};

/* _kernel.pyi documents these. */
PyObject *tensors_configure(PyObject *module, PyObject *args);
PyObject *tensors_checksum(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

/* False, with no exception, unless `object` is a plain CPU tensor whose elements are consecutive. */
bool tensors_read(PyObject *object, struct tensor *);

/* Whether any two share memory. This sorts them. */
bool tensors_overlap(struct segment *, size_t count);

/* Tell autograd that a list or tuple of tensors has changed. False with an exception. */
bool tensors_mark_changed(PyObject *sequence);

#endif
