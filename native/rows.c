#include "rows.h"

#include "tensors.h"

/* The fields of `Tape` in values/reading.py. */
enum { ROWS, SUMMARIES, PAYLOADS, THREADS, SET_ASIDE, KIND_OF, READ_SLOWLY, TAPE_FIELDS };
#define FIELD(tape, field) PyTuple_GET_ITEM(tape, field)

static bool is_list_of_ints(PyObject *value) {
    if (!PyList_CheckExact(value)) return false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); i++)
        if (!PyLong_CheckExact(PyList_GET_ITEM(value, i))) return false;
    return true;
}

/* Consumes `item`, which is NULL if making it failed. */
static bool append_new(PyObject *list, PyObject *item) {
    bool done = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return done;
}

PyObject *split_arguments(PyObject *names, PyObject *values, PyObject *scalar_types) {
    if (!PyTuple_Check(names) || !PyTuple_Check(values) || !PyAnySet_Check(scalar_types))
        return PyErr_Format(PyExc_TypeError, "expected two tuples and a set");
    PyObject *tensors = PyList_New(0), *scalars = PyList_New(0);
    bool simple = tensors && scalars && PyTuple_GET_SIZE(values) <= PyTuple_GET_SIZE(names);

    for (Py_ssize_t i = 0; simple && i < PyTuple_GET_SIZE(values); i++) {
        PyObject *value = PyTuple_GET_ITEM(values, i);
        bool is_tensor = is_plain_tensor(value);
        simple = (is_tensor || is_list_of_ints(value) ||
                  PySet_Contains(scalar_types, (PyObject *)Py_TYPE(value)) > 0) &&
                 append_new(is_tensor ? tensors : scalars,
                            PyTuple_Pack(2, PyTuple_GET_ITEM(names, i), value));
    }
    PyObject *split = simple ? PyTuple_Pack(2, tensors, scalars) : NULL;
    Py_XDECREF(tensors);
    Py_XDECREF(scalars);
    return split || PyErr_Occurred() ? split : Py_NewRef(Py_None);
}

/* `spans` holds the start and the end of each range of addresses, sorted by start. */
static bool is_within(PyObject *spans, const void *address) {
    uint64_t span[2], at = (uintptr_t)address;
    size_t low = 0, high = (size_t)PyBytes_GET_SIZE(spans) / sizeof span;
    while (low < high) {
        size_t middle = (low + high) / 2;
        memcpy(span, PyBytes_AS_STRING(spans) + middle * sizeof span, sizeof span);
        if (at < span[0]) high = middle;
        else if (at < span[1]) return true;
        else low = middle + 1;
    }
    return false;
}

/* Returns a borrowed payload number, None if none is wanted, or NULL if it is not stored yet. */
static PyObject *find_payload(PyObject *payloads, PyObject *summary, PyObject *dtype) {
    if (payloads == Py_None) return Py_None;
    PyObject *key = PyTuple_Pack(2, summary, dtype);
    PyObject *payload = key ? PyDict_GetItem(payloads, key) : NULL;
    Py_XDECREF(key);
    return payload;
}

/* Returns a Reading, or NULL: with no exception set, that leaves the tensor to Python. */
static PyObject *read_quickly(PyObject *tape, PyObject *tensor, PyObject *memory) {
    Layout layout;
    if (memory == Py_None || !parse_layout(PySequence_Fast_ITEMS(memory), &layout)) return NULL;
    if (is_within(FIELD(tape, SET_ASIDE), layout.data)) return NULL;

    PyObject *summary = scan(&layout, FIELD(tape, THREADS), FIELD(tape, SUMMARIES));
    PyObject *dtype = summary ? dtype_of(tensor) : NULL;
    PyObject *payload = dtype ? Py_XNewRef(find_payload(FIELD(tape, PAYLOADS), summary, dtype)) : NULL;
    PyObject *dtype_and_shape[] = {dtype, PyTuple_GET_ITEM(memory, 2)};
    PyObject *kind = payload ? PyObject_Vectorcall(FIELD(tape, KIND_OF), dtype_and_shape, 2, NULL) : NULL;
    PyObject *reading = kind ? PyTuple_Pack(3, kind, summary, payload) : NULL;
    Py_XDECREF(summary);
    Py_XDECREF(dtype);
    Py_XDECREF(payload);
    Py_XDECREF(kind);
    return reading;
}

static PyObject *read_tensor(PyObject *tape, PyObject *tensor) {
    PyObject *memory = memory_of(tensor);
    PyObject *reading = memory ? read_quickly(tape, tensor, memory) : NULL;
    if (!reading && !PyErr_Occurred())
        reading = PyObject_CallFunctionObjArgs(FIELD(tape, READ_SLOWLY), tensor, memory, NULL);
    Py_XDECREF(memory);
    return reading;
}

static bool append_row(PyObject *tape, PyObject *op, PyObject *role, Py_ssize_t index, PyObject *pair) {
    PyObject *key, *tensor, *kind, *summary, *payload;
    if (!PyArg_UnpackTuple(pair, "a key and its tensor", 2, 2, &key, &tensor)) return false;
    PyObject *reading = read_tensor(tape, tensor), *row = NULL;
    if (reading && PyArg_UnpackTuple(reading, "a reading", 3, 3, &kind, &summary, &payload))
        row = Py_BuildValue("(OOnOOOO)", op, role, index, key, kind, summary, payload);
    bool done = row && PyList_SetSlice(FIELD(tape, ROWS), PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, row) == 0;
    Py_XDECREF(reading);
    Py_XDECREF(row);
    return done;
}

PyObject *append_rows(PyObject *tape, PyObject *op, PyObject *role, PyObject *keyed_tensors) {
    if (!PyTuple_Check(tape) || PyTuple_GET_SIZE(tape) != TAPE_FIELDS ||
        !PyBytes_Check(FIELD(tape, SET_ASIDE)) || !PyList_Check(keyed_tensors))
        return PyErr_Format(PyExc_TypeError, "expected a Tape and a list");
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(keyed_tensors); index++)
        if (!append_row(tape, op, role, index, PyList_GET_ITEM(keyed_tensors, index))) return NULL;
    Py_RETURN_NONE;
}
