/* The statistics, checksum and sketch of a whole tensor, in one pass over its memory. */
#ifndef OPSCOPE_SUMMARY_H
#define OPSCOPE_SUMMARY_H

#include "layout.h"

/* Python reads these bytes as SUMMARY in kernels/summary.py. */
typedef struct {
    uint64_t checksum;
    uint64_t count, nan_count, pos_inf_count, neg_inf_count;
    double min, max, sum, abs_sum, square_sum;
    double sketch[SKETCH];
} Summary;

/* Fills the tables of keys and signs. Call it once. */
void summary_prepare(void);

/* The result does not depend on `threads`. With `checksum_only` the rest of it is meaningless,
 * and the pass is several times faster. Returns false if memory ran out. */
bool summarise(const Layout *, const BlockLoops *, unsigned threads, bool checksum_only, Summary *);

#endif
