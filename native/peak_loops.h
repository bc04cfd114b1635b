/* The loop of peak.c, which the compiler vectorises for each instruction set.
 *
 * Floats of one sign are ordered as their bits are, with Inf and then NaN on top. So the greatest
 * signed integer is the top of the positive values, and the greatest unsigned one that of the
 * negative values. Adding one to the exponent makes Inf and NaN wrap around to below zero, which
 * leaves the greatest finite magnitude as a third maximum. */
#include "peak.h"

#define PEAK_LOOP(name, Signed, Unsigned, INF)                                     \
    static void name(const void *values, size_t count, Peak *peak) {               \
        const Unsigned magnitude = (Unsigned)-1 >> 1, neg_inf = ~magnitude | INF;  \
        const Unsigned one = magnitude - INF + 1;                                  \
        Signed positive = 0, finite = (Signed)one;                                 \
        Unsigned negative = 0;                                                     \
        for (size_t i = 0; i < count; i++) {                                       \
            Unsigned bits;                                                         \
            memcpy(&bits, (const char *)values + i * sizeof bits, sizeof bits);    \
            Signed raised = (Signed)((bits & magnitude) + one);                    \
            positive = (Signed)bits > positive ? (Signed)bits : positive;          \
            negative = bits > negative ? bits : negative;                          \
            finite = raised > finite ? raised : finite;                            \
        }                                                                          \
        if (positive > INF || negative > neg_inf) peak->flags |= HAS_NAN;          \
        if (positive == INF) peak->flags |= HAS_POS_INF;                           \
        if (negative == neg_inf) peak->flags |= HAS_NEG_INF;                       \
        Unsigned found = (Unsigned)finite - one;                                   \
        if (found > peak->magnitude) peak->magnitude = found;                      \
    }

PEAK_LOOP(peak_f32, int32_t, uint32_t, 0x7f800000)
PEAK_LOOP(peak_bf16, int16_t, uint16_t, 0x7f80)
PEAK_LOOP(peak_f16, int16_t, uint16_t, 0x7c00)
PEAK_LOOP(peak_f64, int64_t, uint64_t, 0x7ff0000000000000)

static void raise_peak(const void *values, Dtype dtype, size_t count, Peak *peak) {
    if (dtype == F32) peak_f32(values, count, peak);
    else if (dtype == BF16) peak_bf16(values, count, peak);
    else if (dtype == F16) peak_f16(values, count, peak);
    else peak_f64(values, count, peak);
}
