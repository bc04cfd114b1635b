/* Where a strided tensor's values lie, and how to read them in logical order. */
#ifndef OPSCOPE_LAYOUT_H
#define OPSCOPE_LAYOUT_H

#include "block.h"

enum { MAX_DIMS = 64 };

typedef struct {
    const char *data;
    Dtype dtype;
    size_t item_size;
    size_t count;
    /* Dimensions that follow each other in memory are merged, so a dense tensor has just one. */
    int dims;
    size_t sizes[MAX_DIMS];
    size_t strides[MAX_DIMS]; /* in bytes */
} Layout;

/* Starts a layout of one value; add its dimensions outermost first, with strides in items. */
void layout_start(Layout *, const void *data, Dtype);
void layout_add_dim(Layout *, size_t size, size_t stride);

bool layout_is_dense(const Layout *);

/* Copies `count` values, at least one, from logical position `first` on. */
void layout_gather(const Layout *, size_t first, size_t count, void *out);

/* A hash of up to `samples` values spread over the tensor: unequal probes prove a difference. */
uint64_t layout_probe(const Layout *, size_t samples);

#endif
