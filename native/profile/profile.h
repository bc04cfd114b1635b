#pragma once

#include "signature.h"

/* Adds the profiler's type and functions to the Python module. */
bool profile_add_to(PyObject *module);
