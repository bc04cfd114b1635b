/* The file, one per process, from which `opscope profile` makes its tables. */
#pragma once

#include "round.h"

bool spool_is_on(void);

/* Once this returns, the round outlives any end of the process. */
void spool_write(struct round *round);

/* Counts events that could not be kept. An event is one thread's time in one node. */
void spool_drop(size_t events);

/* Says something on stderr, and keeps it for the run. */
__attribute__((format(printf, 1, 2))) void spool_notice(const char *format, ...);
