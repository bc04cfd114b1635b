/* Blocks of the dtypes that have no vector loop: integers, bool and float64. */
#ifndef OPSCOPE_WIDE_H
#define OPSCOPE_WIDE_H

#include "summary.h"

/* Rounds the values to float. Returns a hash of those that lost something, or 0 if none did. */
uint64_t wide_round(const void *values, Dtype, size_t count, float *rounded);

/* Adds the unrounded values to the summary's counts, bounds and sums, and to the sketch. */
void wide_measure(const void *values, Dtype, size_t count, const Projection *, Summary *);

#endif
