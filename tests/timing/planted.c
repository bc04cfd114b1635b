/* Parallel regions whose timing is known. It calls whichever OpenMP runtime torch has loaded. */
#include <unistd.h>

void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void);

typedef struct {
    int slow_thread, microseconds, has_barrier;
} Plan;

static void nothing(void *data) { (void)data; }

static void inner_region(void *data) {
    (void)data;
    GOMP_barrier();
}

static void share(void *data) {
    const Plan *plan = data;
    GOMP_parallel(inner_region, 0, 2, 0);
    if (omp_get_thread_num() == plan->slow_thread) usleep(plan->microseconds);
    if (plan->has_barrier) GOMP_barrier();
}

void unbalanced(int slow_thread, int microseconds, int has_barrier) {
    GOMP_parallel(share, &(Plan){slow_thread, microseconds, has_barrier}, 2, 0);
}

void many_regions(int count, int threads) {
    while (count--) GOMP_parallel(nothing, 0, threads, 0);
}
