#include "tensors.h"

static PyObject *tensor_type, *parameter_type, *dtype_codes, *read_only_address;
static struct {
    PyObject *is_cpu, *is_neg, *dtype, *shape, *stride;
} names;

PyObject *meet_torch(PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "(OO)O!O", &tensor_type, &parameter_type, &PyDict_Type,
                          &dtype_codes, &read_only_address))
        return NULL;
    Py_INCREF(arguments); /* For good: it keeps all four alive. */
    names.is_cpu = PyUnicode_InternFromString("is_cpu");
    names.is_neg = PyUnicode_InternFromString("is_neg");
    names.dtype = PyUnicode_InternFromString("dtype");
    names.shape = PyUnicode_InternFromString("shape");
    names.stride = PyUnicode_InternFromString("stride");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

bool is_plain_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type;
}

PyObject *dtype_of(PyObject *tensor) { return PyObject_GetAttr(tensor, names.dtype); }

/* Consumes `answer`, which is NULL if asking raised. */
static bool is_exactly(PyObject *answer, PyObject *expected) {
    bool same = answer == expected;
    Py_XDECREF(answer);
    return same;
}

/* Returns -1 if asking raised. */
static long long ask_number(PyObject *tensor, const char *method) {
    PyObject *answer = PyErr_Occurred() ? NULL : PyObject_CallMethod(tensor, method, NULL);
    long long number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* FSDP and offloading free a tensor's storage and leave its shape. Its address is then just its
 * offset, and no offset reaches a terabyte. */
static bool has_storage(PyObject *tensor, PyObject *address) {
    uint64_t at = (uintptr_t)PyLong_AsVoidPtr(address);
    if (at >> 40 || ask_number(tensor, "numel") == 0) return true;
    long long offset = ask_number(tensor, "storage_offset");
    return at > (uint64_t)(offset * ask_number(tensor, "element_size")) && !PyErr_Occurred();
}

static PyObject *describe(PyObject *tensor) {
    if (!is_exactly(PyObject_GetAttr(tensor, names.is_cpu), Py_True)) return NULL;
    if (!is_exactly(PyObject_CallMethodNoArgs(tensor, names.is_neg), Py_False)) return NULL;
    PyObject *dtype = dtype_of(tensor);
    PyObject *code = dtype ? PyDict_GetItem(dtype_codes, dtype) : NULL;
    Py_XDECREF(dtype);

    PyObject *address = code ? PyObject_CallOneArg(read_only_address, tensor) : NULL;
    bool in_place = address && has_storage(tensor, address);
    PyObject *shape = in_place ? PyObject_GetAttr(tensor, names.shape) : NULL;
    PyObject *strides = shape ? PyObject_CallMethodNoArgs(tensor, names.stride) : NULL;
    PyObject *memory = strides ? PyTuple_Pack(MEMORY_FIELDS, address, code, shape, strides) : NULL;
    Py_XDECREF(address);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return memory;
}

PyObject *memory_of(PyObject *tensor) {
    PyObject *memory = is_plain_tensor(tensor) ? describe(tensor) : NULL;
    if (memory) return memory;
    /* Sparse, nested, mkldnn and vmapped tensors refuse one of the questions. */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}
