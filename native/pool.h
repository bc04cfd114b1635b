/* Borrows the OpenMP threads that torch has loaded, so that there is no second pool. */
#ifndef OPSCOPE_POOL_H
#define OPSCOPE_POOL_H

#include <stddef.h>

/* Calls job(context, i) for each i below `count`, on up to `threads` threads. Where no OpenMP
 * runtime is loaded, the caller does all the work. */
void pool_for_each(size_t count, unsigned threads, void (*job)(void *, size_t), void *context);

/* Looks for the runtime. Call it once, after torch is imported. */
void pool_find(void);

#endif
