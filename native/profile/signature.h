/* Spells out what a kernel was called on, so that equal calls are described only once. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum { INLINE_WORDS = 64 };

typedef struct {
    int64_t *words;
    size_t count, capacity;
    bool is_cut_short; /* for want of memory */
    int64_t inline_words[INLINE_WORDS];
} Signature;

bool signature_prepare(void);

void signature_begin(Signature *signature);
void signature_add_word(Signature *signature, int64_t word);
/* Adds the dtype and shape of each tensor in `value`, which may be a tuple, a list or a dict. */
void signature_add_tensors(Signature *signature, PyObject *value, PyTypeObject *tensor_type);
/* Returns it as bytes, and frees it. */
PyObject *signature_finish(Signature *signature);
