#include "peak.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "pool.h"

enum { CHUNK = 1 << 17 };

typedef struct {
    Layout layout;
    const BlockLoops *loops;
    _Atomic uint64_t magnitude;
    atomic_uint flags;
} Search;

/* The order of the values does not matter here, so a transposed tensor is read as it lies and an
 * expanded one only once. */
static void in_memory_order(const Layout *from, Layout *to) {
    bool taken[MAX_DIMS] = {false};
    layout_start(to, from->data, from->dtype);
    for (int left = from->dims; left > 0; left--) {
        int widest = -1;
        for (int dim = 0; dim < from->dims; dim++)
            if (!taken[dim] && (widest < 0 || from->strides[dim] > from->strides[widest]))
                widest = dim;
        taken[widest] = true;
        if (from->strides[widest])
            layout_add_dim(to, from->sizes[widest], from->strides[widest] / from->item_size);
    }
}

static void search_chunk(void *context, size_t chunk) {
    Search *search = context;
    const Layout *layout = &search->layout;
    size_t first = chunk * CHUNK, end = layout->count - first < CHUNK ? layout->count : first + CHUNK;
    size_t step = layout_is_dense(layout) ? CHUNK : BLOCK;
    _Alignas(64) char gathered[BLOCK * sizeof(double)];

    Peak peak = {0};
    for (; first < end; first += step) {
        size_t count = end - first < step ? end - first : step;
        const void *values = gathered;
        if (layout_is_dense(layout)) values = layout->data + first * layout->item_size;
        else layout_gather(layout, first, count, gathered);
        search->loops->peak(values, layout->dtype, count, &peak);
    }
    atomic_fetch_or(&search->flags, peak.flags);
    uint64_t known = atomic_load(&search->magnitude);
    while (known < peak.magnitude &&
           !atomic_compare_exchange_weak(&search->magnitude, &known, peak.magnitude)) {}
}

static double value_of(uint64_t bits, Dtype dtype) {
    if (dtype == F16) {
        int exponent = (int)(bits >> 10), mantissa = bits & 0x3ff;
        return exponent ? ldexp(0x400 + mantissa, exponent - 25) : ldexp(mantissa, -24);
    }
    double wide;
    float narrow;
    uint32_t word = (uint32_t)(dtype == BF16 ? bits << 16 : bits);
    memcpy(&wide, &bits, sizeof wide);
    memcpy(&narrow, &word, sizeof narrow);
    return dtype == F64 ? wide : narrow;
}

double find_peak(const Layout *values, const BlockLoops *loops, unsigned threads, unsigned *flags) {
    Search search = {.loops = loops};
    if (values->count) {
        in_memory_order(values, &search.layout);
        pool_for_each((search.layout.count + CHUNK - 1) / CHUNK, threads, search_chunk, &search);
    }
    *flags = atomic_load(&search.flags);
    return value_of(atomic_load(&search.magnitude), values->dtype);
}
