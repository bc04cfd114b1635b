/* The Python module opscope.kernels._native; _native.pyi documents it.
 *
 * Each function starts with a tensor's address, dtype code, shape and strides. The address is
 * trusted: only kernels/strided.py and kernels/buffers.py pass one, after checking it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "pool.h"
#include "summary.h"

enum {
    TENSOR_ARGUMENTS = 4,
    /* Below this many values, handing the GIL over costs more than the work takes. */
    RELEASE_GIL_COUNT = 1 << 18,
    REPEAT_SAMPLES = 4,
    PROBE_SAMPLES = 16,
};

static const BlockLoops *loops;

static bool parse_layout(PyObject *const *args, Py_ssize_t given, Py_ssize_t extra, Layout *layout) {
    if (given != TENSOR_ARGUMENTS + extra || !PyTuple_Check(args[2]) || !PyTuple_Check(args[3])) {
        PyErr_SetString(PyExc_TypeError, "wrong arguments; see _native.pyi");
        return false;
    }
    const void *data = PyLong_AsVoidPtr(args[0]);
    size_t dtype = PyLong_AsSize_t(args[1]);
    Py_ssize_t dims = PyTuple_GET_SIZE(args[2]);
    if (PyErr_Occurred()) return false;
    if (dtype >= DTYPE_COUNT || dims > MAX_DIMS || dims != PyTuple_GET_SIZE(args[3])) {
        PyErr_SetString(PyExc_ValueError, "unknown dtype, or an impossible number of dimensions");
        return false;
    }
    layout_start(layout, data, (Dtype)dtype);
    for (Py_ssize_t dim = 0; dim < dims; dim++)
        layout_add_dim(layout, PyLong_AsSize_t(PyTuple_GET_ITEM(args[2], dim)),
                       PyLong_AsSize_t(PyTuple_GET_ITEM(args[3], dim)));
    return !PyErr_Occurred();
}

static PyThreadState *release_gil_for(const Layout *layout) {
    return layout->count >= RELEASE_GIL_COUNT ? PyEval_SaveThread() : NULL;
}

static void retake_gil(PyThreadState *released) {
    if (released) PyEval_RestoreThread(released);
}

static bool run_pass(const Layout *layout, PyObject *threads, bool checksum_only, Summary *summary) {
    long thread_count = PyLong_AsLong(threads);
    if (PyErr_Occurred()) return false;
    PyThreadState *released = release_gil_for(layout);
    bool done = summarise(layout, loops, (unsigned)thread_count, checksum_only, summary);
    retake_gil(released);
    if (!done) PyErr_NoMemory();
    return done;
}

/* Returns `earlier` if the tensor has its checksum, and a new summary otherwise. */
static PyObject *reuse_or_summarise(const Layout *layout, PyObject *threads, PyObject *earlier) {
    Summary summary;
    if (earlier && PyBytes_Check(earlier) && PyBytes_GET_SIZE(earlier) == sizeof summary) {
        if (!run_pass(layout, threads, true, &summary)) return NULL;
        if (!memcmp(PyBytes_AS_STRING(earlier), &summary.checksum, sizeof summary.checksum))
            return Py_NewRef(earlier);
    }
    if (!run_pass(layout, threads, false, &summary)) return NULL;
    return PyBytes_FromStringAndSize((const char *)&summary, sizeof summary);
}

static PyObject *py_summarise(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    Layout layout;
    if (!parse_layout(args, given, 2, &layout)) return NULL;
    PyObject *threads = args[TENSOR_ARGUMENTS], *seen = args[TENSOR_ARGUMENTS + 1];
    if (!PyDict_Check(seen)) return reuse_or_summarise(&layout, threads, NULL);

    PyObject *key = PyLong_FromUnsignedLongLong(layout_probe(&layout, REPEAT_SAMPLES));
    if (!key) return NULL;
    /* Owned, since another thread may replace the entry while the GIL is released. */
    PyObject *earlier = Py_XNewRef(PyDict_GetItem(seen, key));
    PyObject *summary = reuse_or_summarise(&layout, threads, earlier);
    if (summary && summary != earlier && PyDict_SetItem(seen, key, summary) < 0) Py_CLEAR(summary);
    Py_XDECREF(earlier);
    Py_DECREF(key);
    return summary;
}

static PyObject *py_probe(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    Layout layout;
    if (!parse_layout(args, given, 0, &layout)) return NULL;
    return PyLong_FromUnsignedLongLong(layout_probe(&layout, PROBE_SAMPLES));
}

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    Layout layout;
    if (!parse_layout(args, given, 0, &layout)) return NULL;
    PyObject *copy = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(layout.count * layout.item_size));
    if (!copy || !layout.count) return copy;
    PyThreadState *released = release_gil_for(&layout);
    layout_gather(&layout, 0, layout.count, PyBytes_AS_STRING(copy));
    retake_gil(released);
    return copy;
}

static PyObject *py_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    PyObject *names = PyList_New(0);
    for (size_t nth = 0; names && usable_loops(nth); nth++) {
        PyObject *name = PyUnicode_FromString(usable_loops(nth)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_start(PyObject *Py_UNUSED(module), PyObject *isa) {
    const char *name = PyUnicode_AsUTF8(isa);
    if (!name) return NULL;
    pool_find();
    for (size_t nth = 0; usable_loops(nth); nth++) {
        if (strcmp(usable_loops(nth)->name, name)) continue;
        loops = usable_loops(nth);
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "this CPU cannot run %R", isa);
}

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef methods[] = {
    {"summarise", FASTCALL(py_summarise), NULL},
    {"probe", FASTCALL(py_probe), NULL},
    {"gather", FASTCALL(py_gather), NULL},
    {"isas", py_isas, METH_NOARGS, NULL},
    {"start", py_start, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    summary_prepare();
    loops = usable_loops(0);
    return PyModule_Create(&definition);
}
