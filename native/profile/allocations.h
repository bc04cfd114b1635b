/* Counts the bytes that torch's CPU allocator has handed out since counting began. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void allocations_start(void);
void allocations_stop(void);

int64_t allocations_live(void);
/* The peak is the most that has been live since it was last reset. */
void allocations_reset_peak(void);
int64_t allocations_peak(void);

void *on_allocate(size_t size);
void on_release(void *address);
