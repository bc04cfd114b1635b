#include "wide.h"

#include <math.h>
#include <string.h>

static inline double value_at(const void *values, Dtype dtype, size_t i) {
    switch (dtype) {
    case F64: return ((const double *)values)[i];
    case I64: return (double)((const int64_t *)values)[i];
    case I32: return ((const int32_t *)values)[i];
    case I16: return ((const int16_t *)values)[i];
    case I8: return ((const int8_t *)values)[i];
    default: return ((const uint8_t *)values)[i];
    }
}

static inline void round_small(const void *values, Dtype dtype, size_t count, float *rounded) {
    for (size_t i = 0; i < count; i++) rounded[i] = (float)value_at(values, dtype, i);
}

uint64_t wide_round(const void *values, Dtype dtype, size_t count, float *rounded) {
    /* These always fit. Each is spelled out so that its loop vectorises: masks are large. */
    switch (dtype) {
    case U8: round_small(values, U8, count, rounded); return 0;
    case I8: round_small(values, I8, count, rounded); return 0;
    case I16: round_small(values, I16, count, rounded); return 0;
    default: break;
    }

    uint64_t lost = 0;
    for (size_t i = 0; i < count; i++) {
        double x = value_at(values, dtype, i);
        rounded[i] = (float)x;
        /* Past 2^53 not even a double tells two integers apart. */
        bool huge = dtype == I64 && fabs(x) >= 0x1p53;
        if (huge || (rounded[i] != x && !isnan(x))) {
            uint64_t bits;
            memcpy(&bits, huge ? (const void *)((const int64_t *)values + i) : &x, sizeof bits);
            lost += mix(bits + mix(i));
        }
    }
    return lost;
}

void wide_measure(const void *values, Dtype dtype, size_t count, const Projection *projection,
                  Summary *summary) {
    for (size_t i = 0; i < count; i++) {
        double x = value_at(values, dtype, i);
        if (!isfinite(x)) {
            summary->nan_count += x != x;
            summary->pos_inf_count += x > 0;
            summary->neg_inf_count += x < 0;
            continue;
        }
        if (x < summary->min) summary->min = x;
        if (x > summary->max) summary->max = x;
        summary->sum += x;
        summary->abs_sum += fabs(x);
        summary->square_sum += x * x;
        projection->buckets[i % SKETCH] += projection->sign * projection->signs[i] * x;
    }
}
