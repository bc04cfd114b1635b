#include "hooks.h"

#include "allocations.h"
#include "regions.h"

Redirect hooks[HOOK_COUNT] = {
    [PARALLEL] = {.name = "GOMP_parallel", .stand_in = on_parallel},
    [BARRIER] = {.name = "GOMP_barrier", .stand_in = on_barrier},
    [LOOP_END] = {.name = "GOMP_loop_end", .stand_in = on_loop_end},
    [SECTIONS_END] = {.name = "GOMP_sections_end", .stand_in = on_sections_end},
    [THREAD_NUMBER] = {.name = "omp_get_thread_num"},
    [MAX_THREADS] = {.name = "omp_get_max_threads"},
    [FOREIGN_PARALLEL] = {.name = "__kmpc_fork_call"},
    [ALLOCATE] = {.name = "_ZN3c109alloc_cpuEm", .stand_in = on_allocate},
    [RELEASE] = {.name = "_ZN3c108free_cpuEPv", .stand_in = on_release},
};

static size_t users;
static unsigned long long hooked_generation;

static void hook_all(void) {
    hooked_generation = got_generation();
    got_redirect(hooks, HOOK_COUNT);
}

void hooks_attach(void) {
    if (users++) return;
    allocations_start();
    hook_all();
}

void hooks_refresh(void) {
    if (users && got_generation() != hooked_generation) hook_all();
}

void hooks_detach(void) {
    if (!users || --users) return;
    got_restore(hooks, HOOK_COUNT);
    allocations_stop();
}
