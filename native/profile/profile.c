/* The profiler's face to Python; kernels/_native.pyi documents it. */
#include "profile.h"

#include "allocations.h"
#include "clock.h"
#include "hooks.h"
#include "tape.h"

static struct {
    PyObject *here, *op;
} names;

/* What `dispatch` is bound to, and then what torch passes; it leaves out empty keywords. */
enum { TAPE, POSITIONS, PLAIN_KERNELS, FIND_HOLDER, SLOW_DISPATCH, BOUND_COUNT };
enum { MODE, OPERATOR, TYPES, ARGS, KWARGS };

static PyObject *holder_of_kernel(PyObject *const *bound, PyObject *mode) {
    PyObject *here = PyObject_GetAttr(bound[POSITIONS], names.here);
    PyObject *holder = here ? PyObject_GetAttr(here, names.op) : NULL;
    Py_XDECREF(here);
    if (holder != Py_None) return holder;
    Py_DECREF(holder);
    return PyObject_CallOneArg(bound[FIND_HOLDER], mode);
}

static PyObject *dispatch(PyObject *state, PyObject *const *given, Py_ssize_t count) {
    int64_t entered_ns = now_ns();
    PyObject *const *bound = PySequence_Fast_ITEMS(state);
    PyObject *kwargs = count > KWARGS ? given[KWARGS] : NULL, *plain = NULL;
    if (count > ARGS && PyTuple_Check(given[ARGS]) && (!kwargs || PyDict_Check(kwargs))) {
        /* By address, as an operator's own hash is written in Python. */
        PyObject *address = PyLong_FromVoidPtr(given[OPERATOR]);
        if (!address) return NULL;
        plain = PyDict_GetItem(bound[PLAIN_KERNELS], address);
        Py_DECREF(address);
    }
    if (!plain || !PyTuple_Check(plain) || PyTuple_GET_SIZE(plain) != 2)
        return PyObject_Vectorcall(bound[SLOW_DISPATCH], given, (size_t)count, NULL);

    Py_INCREF(plain);
    Tape *tape = (Tape *)bound[TAPE];
    PyObject *kernel = PyTuple_GET_ITEM(plain, 0), *run = PyTuple_GET_ITEM(plain, 1), *result = NULL;
    PyObject *holder = tape_is_timing(tape) ? Py_NewRef(Py_None) : holder_of_kernel(bound, given[MODE]);
    if (holder == Py_None) result = PyObject_Call(run, given[ARGS], kwargs);
    else if (holder) result = tape_time(tape, entered_ns, holder, kernel, run, given[ARGS], kwargs);
    Py_XDECREF(holder);
    Py_DECREF(plain);
    return result;
}

static PyObject *py_timing_dispatch(PyObject *Py_UNUSED(module), PyObject *bound) {
    static PyMethodDef definition = {"__torch_dispatch__", (PyCFunction)(void (*)(void))dispatch,
                                     METH_FASTCALL, NULL};
    PyObject *parts[BOUND_COUNT];
    if (!PyArg_ParseTuple(bound, "O!OO!OO", &tape_type, &parts[TAPE], &parts[POSITIONS], &PyDict_Type,
                          &parts[PLAIN_KERNELS], &parts[FIND_HOLDER], &parts[SLOW_DISPATCH]))
        return NULL;
    return PyCFunction_New(&definition, bound);
}

static PyObject *py_attach_hooks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    hooks_attach();
    Py_RETURN_NONE;
}

static PyObject *py_refresh_hooks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    hooks_refresh();
    Py_RETURN_NONE;
}

static PyObject *py_detach_hooks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    hooks_detach();
    Py_RETURN_NONE;
}

static PyObject *py_hooked_callers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    size_t of_allocator = hooks[RELEASE].callers ? hooks[ALLOCATE].callers : 0;
    return Py_BuildValue("nnn", (Py_ssize_t)hooks[PARALLEL].callers,
                         (Py_ssize_t)hooks[FOREIGN_PARALLEL].callers, (Py_ssize_t)of_allocator);
}

static PyObject *py_live_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromLongLong(allocations_live());
}

static PyMethodDef functions[] = {
    {"timing_dispatch", py_timing_dispatch, METH_VARARGS, NULL},
    {"attach_hooks", py_attach_hooks, METH_NOARGS, NULL},
    {"refresh_hooks", py_refresh_hooks, METH_NOARGS, NULL},
    {"detach_hooks", py_detach_hooks, METH_NOARGS, NULL},
    {"hooked_callers", py_hooked_callers, METH_NOARGS, NULL},
    {"live_bytes", py_live_bytes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

bool profile_add_to(PyObject *module) {
    names.here = PyUnicode_InternFromString("here");
    names.op = PyUnicode_InternFromString("op");
    return names.here && names.op && signature_prepare() &&
           PyModule_AddType(module, &tape_type) == 0 && PyModule_AddFunctions(module, functions) == 0;
}
