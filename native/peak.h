/* The least that a search for NaN needs of a float tensor, read at the speed of memory. */
#ifndef OPSCOPE_PEAK_H
#define OPSCOPE_PEAK_H

#include "layout.h"

/* These match kernels/peaks.py. A NaN may hide the infinities of its own sign. */
enum { HAS_NAN = 1, HAS_POS_INF = 2, HAS_NEG_INF = 4 };

/* `values` holds F32, BF16, F16 or F64. Returns the largest finite magnitude, and sets `flags`. */
double find_peak(const Layout *values, const BlockLoops *, unsigned threads, unsigned *flags);

#endif
