/* A digest of which objects some others refer to; _addresses.pyi documents it.
 *
 * Python would have to take a reference to each of those objects, and so fetch it from memory. This
 * reads only the holders.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>

static int add(PyObject *object, void *digest) {
    uint64_t mixed = (*(uint64_t *)digest ^ (uintptr_t)object) * 0x9e3779b97f4a7c15u;
    *(uint64_t *)digest = mixed ^ mixed >> 32;
    return 0;
}

static void add_held(PyObject *holder, uint64_t *digest) {
    if (PyDict_Check(holder)) { /* The collector leaves out keys that are strings. */
        PyObject *key, *value;
        for (Py_ssize_t at = 0; PyDict_Next(holder, &at, &key, &value);)
            add(key, digest), add(value, digest);
    }
    /* To traverse a class that is written in C is a fatal error. */
    if (!PyDict_CheckExact(holder) && !PyType_Check(holder) && PyType_IS_GC(Py_TYPE(holder)))
        ((traverseproc)PyType_GetSlot(Py_TYPE(holder), Py_tp_traverse))(holder, add, digest);
    add(NULL, digest); /* Or an item could move from one list to the next unseen. */
}

static PyObject *held_by(PyObject *Py_UNUSED(module), PyObject *holders) {
    uint64_t digest = 0;
    Py_ssize_t count = PyList_Size(holders);
    for (Py_ssize_t i = 0; i < count; i++) add_held(PyList_GetItem(holders, i), &digest);
    return count < 0 ? NULL : PyLong_FromUnsignedLongLong(digest);
}

static PyMethodDef functions[] = {{"held_by", held_by, METH_O, NULL}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_addresses", .m_methods = functions,
};

PyMODINIT_FUNC PyInit__addresses(void) { return PyModule_Create(&definition); }
