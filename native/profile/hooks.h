/* The functions of other libraries that a profile listens to. */
#pragma once

#include "got.h"

enum {
    PARALLEL, BARRIER, LOOP_END, SECTIONS_END, THREAD_NUMBER, MAX_THREADS, /* GNU OpenMP */
    FOREIGN_PARALLEL,                                                      /* Intel's and LLVM's */
    ALLOCATE, RELEASE,                                                     /* torch's CPU memory */
    HOOK_COUNT
};

extern Redirect hooks[HOOK_COUNT];

#define REAL(hook, type) ((type)hooks[hook].real)

/* Calls nest, and are made under the GIL. The last to detach removes the hooks. */
void hooks_attach(void);
void hooks_detach(void);
/* Hook any library that has been loaded since, such as a compiled model's. */
void hooks_refresh(void);
