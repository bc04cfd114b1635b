/* The type _native.Tape: it times ops, and holds their events until Python takes them. */
#pragma once

#include "signature.h"

#include "regions.h"

/* EVENT in kernels/tape.py. */
typedef struct {
    int64_t number, holder, signature, start_ns, end_ns, peak_bytes, shares, dropped, own_ns;
} Event;

typedef struct {
    char *bytes;
    size_t size, capacity;
} Buffer;

typedef struct {
    PyObject_HEAD
    PyObject *tensor_type, *describe, *on_full, *on_fault;
    PyObject *signatures; /* {a signature's bytes: the number that `describe` gave it} */
    PyObject *holders;    /* the modules' ops that the events name by position */
    Buffer events, shares;
    size_t max_rows;
    long long next_number;
    int64_t flushing_ns; /* not yet charged to an event */
} Tape;

extern PyTypeObject tape_type;

/* Returns run(*args, **kwargs), having recorded it. `kwargs` may be NULL. */
PyObject *tape_time(Tape *tape, int64_t entered_ns, PyObject *holder, PyObject *kernel,
                    PyObject *run, PyObject *args, PyObject *kwargs);
/* Says whether this thread is inside an op that the tape is timing whole. */
bool tape_is_timing(const Tape *tape);
