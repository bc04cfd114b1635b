/* Vector types of WIDTH floats, as GCC and Clang both spell them. A cast keeps the bits, and a
 * pointer to one may point at any address. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define VECTOR __attribute__((vector_size(WIDTH * 4), aligned(1), may_alias))

typedef float Floats VECTOR;
typedef double Doubles VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t Words VECTOR;
typedef uint64_t Longs VECTOR;
