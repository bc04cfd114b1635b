/* Which block loops this CPU can run. */
#include "block.h"

const BlockLoops *usable_loops(size_t nth) {
#ifdef OPSCOPE_X86
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    /* Every CPU with these two has F16C, which older compilers cannot ask about. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx512 && nth-- == 0) return &avx512_loops;
    if (avx2 && nth-- == 0) return &avx2_loops;
#endif
    return nth == 0 ? &portable_loops : NULL;
}
