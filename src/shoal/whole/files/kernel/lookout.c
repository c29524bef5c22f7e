/* Notices the files that compiled code opens for writing, which Python never sees.
 *
 * A library calls `open` and `fopen` through a table of addresses that the loader fills in. `watch`
 * points those entries at functions here, as memory and I/O profilers do. They make the real call,
 * and ask Python to report the path as soon as the script's thread is back in Python.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "Other processors lay their tables out in other ways."
#endif

static PyObject *report; /* NULL while nobody watches. */
static pthread_t script;
static pid_t process;

static int deliver(void *path) {
    PyObject *result = report ? PyObject_CallFunction(report, "y", path) : Py_NewRef(Py_None);
    free(path);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void note(const char *path) {
    if (!report || !pthread_equal(pthread_self(), script) || getpid() != process) return;
    char *copy = strdup(path);
    if (copy && Py_AddPendingCall(deliver, copy) < 0) free(copy);
}

static int open_and_note(const char *path, int flags, mode_t mode) {
    int descriptor = open(path, flags, mode);
    if (descriptor >= 0 && flags & (O_TRUNC | O_APPEND)) note(path);
    return descriptor;
}

static FILE *fopen_and_note(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (file && *mode != 'r') note(path);
    return file;
}

static void *stand_in_for(const char *name) {
    if (*name == 'o' && !(strcmp(name, "open") && strcmp(name, "open64"))) return open_and_note;
    if (*name == 'f' && !(strcmp(name, "fopen") && strcmp(name, "fopen64"))) return fopen_and_note;
    return NULL;
}

/* Python's own calls are seen in Python, and a GPU's libraries write only their caches and logs. */
static int is_left_alone(const char *library) {
    const char *name = strrchr(library, '/');
    const char *starts[] = {"/_lookout.", "/libpython", "/libcuda", "/libnv", "/libnccl"};
    for (size_t i = 0; name && i < sizeof starts / sizeof *starts; i++)
        if (!strncmp(name, starts[i], strlen(starts[i]))) return 1;
    return !name;
}

static void divert(const struct dl_phdr_info *library, int memory) {
    uintptr_t base = library->dlpi_addr, facts[DT_NUM] = {0};
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == PT_DYNAMIC)
            for (Elf64_Dyn *fact = (void *)(base + library->dlpi_phdr[i].p_vaddr); fact->d_tag; fact++)
                if (fact->d_tag < DT_NUM) facts[fact->d_tag] = fact->d_un.d_val;
    /* Some loaders have added the base to these addresses, and some have not. */
#define ADDRESS(tag) (void *)(facts[tag] + (facts[tag] < base ? base : 0))
    const Elf64_Sym *symbols = ADDRESS(DT_SYMTAB);
    const char *names = ADDRESS(DT_STRTAB);
    const Elf64_Rela *tables[] = {ADDRESS(DT_JMPREL), ADDRESS(DT_RELA)};
    size_t bytes[] = {facts[DT_PLTRELSZ], facts[DT_RELASZ]};

    for (int t = 0; t < 2; t++)
        for (size_t i = 0; i < bytes[t] / sizeof(Elf64_Rela); i++) {
            void *stand_in = stand_in_for(names + symbols[ELF64_R_SYM(tables[t][i].r_info)].st_name);
            uintptr_t entry = base + tables[t][i].r_offset;
            /* A small value is no address yet: another thread is still loading this library. */
            if (stand_in && *(uintptr_t *)entry > UINT32_MAX)
                if (pwrite(memory, &stand_in, sizeof stand_in, (off_t)entry) < 0) return;
        }
}

struct pass {
    int memory; /* Through this file, a table that is mapped read-only can still be written. */
    size_t count;
};

/* Libraries are listed in the order of loading, so unless one has gone, only the last are new. */
static int visit(struct dl_phdr_info *library, size_t Py_UNUSED(size), void *data) {
    static size_t visited;
    static unsigned long long unloaded;
    struct pass *pass = data;
    if (library->dlpi_subs != unloaded) visited = 0, unloaded = library->dlpi_subs;
    if (++pass->count <= visited) return 0;
    visited = pass->count;
    if (!is_left_alone(library->dlpi_name)) divert(library, pass->memory);
    return 0;
}

static PyObject *cover_new_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    struct pass pass = {.memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC)};
    if (pass.memory >= 0) {
        dl_iterate_phdr(visit, &pass);
        close(pass.memory);
    }
    Py_RETURN_NONE;
}

static PyObject *watch(PyObject *module, PyObject *callback) {
    PyObject *old = report;
    report = callback == Py_None ? NULL : Py_NewRef(callback);
    script = pthread_self(), process = getpid();
    Py_XDECREF(old);
    return report ? cover_new_libraries(module, NULL) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"watch", watch, METH_O, NULL},
    {"cover_new_libraries", cover_new_libraries, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_lookout", .m_methods = functions,
};

PyMODINIT_FUNC PyInit__lookout(void) { return PyModule_Create(&definition); }
