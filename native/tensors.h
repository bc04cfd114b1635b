/* What we know of torch's tensors. They are asked through Python, so nothing links to libtorch. */
#ifndef OPSCOPE_TENSORS_H
#define OPSCOPE_TENSORS_H

#include "scan.h"

/* Takes the arguments of `meet_torch` in _native.pyi. Call it before the others. */
PyObject *meet_torch(PyObject *arguments);

bool is_plain_tensor(PyObject *);

/* Returns the tuple that parse_layout reads, or None unless the tensor is an ordinary one on the
 * CPU with its memory in place. Every address of a tensor comes from here. */
PyObject *memory_of(PyObject *tensor);

PyObject *dtype_of(PyObject *tensor);

#endif
