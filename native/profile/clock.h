#pragma once

#include <stdint.h>
#include <time.h>

/* The clock of Python's time.monotonic_ns. */
static inline int64_t now_ns(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
