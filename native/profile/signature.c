#include "signature.h"

enum { UNKNOWN = -1, MAX_DEPTH = 3 };

static PyObject *dtype_name, *shape_name;

bool signature_prepare(void) {
    dtype_name = PyUnicode_InternFromString("dtype");
    shape_name = PyUnicode_InternFromString("shape");
    return dtype_name && shape_name;
}

void signature_begin(Signature *signature) {
    signature->words = signature->inline_words;
    signature->count = 0, signature->capacity = INLINE_WORDS, signature->is_cut_short = false;
}

static void release(Signature *signature) {
    if (signature->words != signature->inline_words) PyMem_Free(signature->words);
}

void signature_add_word(Signature *signature, int64_t word) {
    if (signature->count == signature->capacity) {
        int64_t *words = PyMem_New(int64_t, 2 * signature->capacity);
        signature->is_cut_short |= !words;
        if (!words) return;
        memcpy(words, signature->words, signature->count * sizeof *words);
        release(signature);
        signature->words = words, signature->capacity *= 2;
    }
    signature->words[signature->count++] = word;
}

static void add_tensor(Signature *signature, PyObject *tensor) {
    /* Each dtype is one object that never dies, so its address will do for its name. */
    PyObject *dtype = PyObject_GetAttr(tensor, dtype_name);
    signature_add_word(signature, (int64_t)(intptr_t)dtype);
    PyObject *shape = dtype ? PyObject_GetAttr(tensor, shape_name) : NULL;
    if (!shape) PyErr_Clear(); /* A nested tensor has none. */
    Py_ssize_t rank = shape && PyTuple_Check(shape) ? PyTuple_GET_SIZE(shape) : UNKNOWN;
    signature_add_word(signature, rank);
    for (Py_ssize_t axis = 0; axis < rank; axis++) {
        /* Reading a symbolic size would fix its value. */
        PyObject *size = PyTuple_GET_ITEM(shape, axis);
        signature_add_word(signature, PyLong_CheckExact(size) ? PyLong_AsLongLong(size) : UNKNOWN);
    }
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
}

static void add_within(Signature *signature, PyObject *value, PyTypeObject *tensor_type, int depth) {
    if (PyTuple_Check(value) || PyList_Check(value)) {
        for (Py_ssize_t i = 0; depth < MAX_DEPTH && i < PySequence_Fast_GET_SIZE(value); i++)
            add_within(signature, PySequence_Fast_GET_ITEM(value, i), tensor_type, depth + 1);
    } else if (PyDict_Check(value)) {
        PyObject *item;
        for (Py_ssize_t at = 0; depth < MAX_DEPTH && PyDict_Next(value, &at, NULL, &item);)
            add_within(signature, item, tensor_type, depth + 1);
    } else if (PyObject_TypeCheck(value, tensor_type)) {
        add_tensor(signature, value);
    } else if (value == Py_None) {
        signature_add_word(signature, 0); /* Which gradients are left out changes the work. */
    }
}

void signature_add_tensors(Signature *signature, PyObject *value, PyTypeObject *tensor_type) {
    add_within(signature, value, tensor_type, 0);
    signature_add_word(signature, UNKNOWN);
}

PyObject *signature_finish(Signature *signature) {
    Py_ssize_t size = (Py_ssize_t)(signature->count * sizeof(int64_t));
    PyObject *bytes = signature->is_cut_short
                          ? PyErr_NoMemory()
                          : PyBytes_FromStringAndSize((const char *)signature->words, size);
    release(signature);
    return bytes;
}
