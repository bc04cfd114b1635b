/* Times each thread's share of the OpenMP regions that an op opens. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* SHARE in kernels/tape.py. It fills one cache line, so that threads do not slow each other. */
typedef struct {
    int64_t thread, region, fork_ns, start_ns, sync_ns, end_ns, inner_wait_ns, inner_barriers;
} Share;

typedef struct {
    size_t count;
    int64_t regions, dropped;
} Bookmark;

typedef struct {
    const Share *shares; /* valid until this thread listens again */
    size_t count;
    int64_t first_region, dropped;
} Heard;

/* Between these two, the regions that this thread opens are recorded. Pairs may nest. */
Bookmark regions_listen(size_t max_shares);
Heard regions_collect(Bookmark since);

void on_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
void on_barrier(void);
void on_loop_end(void);
void on_sections_end(void);
