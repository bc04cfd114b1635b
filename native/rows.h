/* The dump's inner loops: thousands of tensors a round, each too small to bear Python's cost.
 * Both do the common case only, and _native.pyi documents them. */
#ifndef OPSCOPE_ROWS_H
#define OPSCOPE_ROWS_H

#include "scan.h"

PyObject *split_arguments(PyObject *names, PyObject *values, PyObject *scalar_types);
PyObject *append_rows(PyObject *tape, PyObject *op, PyObject *role, PyObject *keyed_tensors);

#endif
