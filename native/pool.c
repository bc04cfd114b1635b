#define _GNU_SOURCE
#include "pool.h"

#include <dlfcn.h>
#include <stdatomic.h>

typedef struct {
    void (*job)(void *, size_t);
    void *context;
    size_t count;
    atomic_size_t next;
} Work;

static void (*gomp_parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

/* torch loads its runtime with RTLD_GLOBAL, whatever name its wheel gave the library. */
void pool_find(void) { *(void **)&gomp_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel"); }

static void take_jobs(void *data) {
    Work *work = data;
    for (size_t i; (i = atomic_fetch_add(&work->next, 1)) < work->count;) work->job(work->context, i);
}

void pool_for_each(size_t count, unsigned threads, void (*job)(void *, size_t), void *context) {
    Work work = {job, context, count, 0};
    if (gomp_parallel && threads > 1 && count > 1) gomp_parallel(take_jobs, &work, threads, 0);
    else take_jobs(&work);
}
