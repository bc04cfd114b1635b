#include "lanes.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "spool.h"

enum { MAX_THREADS = 1024, MAX_CLOSING_SITES = 8 };

/* The threads at work on one round. Teams are never freed, so a stale pointer is safe to follow. */
struct team {
    struct round *round; /* NULL unless open */
    atomic_uint session; /* Changes as it opens and closes. */
    atomic_int thread_count;
    struct lane *lanes[MAX_THREADS];
    struct lane *used[MAX_THREADS];
};

static struct team teams[MAX_ROUNDS_AT_ONCE];
static pthread_rwlock_t teams_lock = PTHREAD_RWLOCK_INITIALIZER;

/* Without OpenMP, a worker may leave the last barrier after the graph has been written out. So
 * it keeps the time at which it left to itself, and writes to its lane only on its way into
 * a node or a barrier, when the caller is sure to be waiting for it. */
static __thread struct member {
    struct team *team;
    unsigned session;
    struct lane *lane;
    int next_node;
    int64_t released_ns;
    void *last_site;
} me __attribute__((tls_model("initial-exec")));

/* Where ggml's loop over the nodes calls the barrier, as learned from the calls that come just
 * before a start. This tells a node's closing barrier from its inner ones even when no start
 * follows: before an empty node, an unknown fused kernel, or the end of the graph. */
static _Atomic(void *) closing_sites[MAX_CLOSING_SITES];

static bool is_closing(void *site) {
    for (int index = 0; index < MAX_CLOSING_SITES; index++)
        if (atomic_load_explicit(&closing_sites[index], memory_order_relaxed) == site) return true;
    return false;
}

static void learn_closing(void *site) {
    for (int index = 0; index < MAX_CLOSING_SITES; index++) {
        void *known = NULL;
        if (atomic_compare_exchange_strong(&closing_sites[index], &known, site) || known == site)
            return;
    }
}

static bool is_member(void) { return me.team && me.team->session == me.session; }

static void join(struct team *team, int thread) {
    me = (struct member){.team = team, .session = team->session};
    me.next_node = team->round->next_node;
    struct lane *lane = thread >= 0 && thread < MAX_THREADS ? team->lanes[thread] : NULL;
    if (!lane && thread >= 0 && thread < MAX_THREADS) {
        lane = team->lanes[thread] = aligned_alloc(_Alignof(struct lane), sizeof *lane);
        if (lane) *lane = (struct lane){.thread = thread};
    }
    if (!lane) return;
    lane->is_closed = true;
    me.lane = lane;
    for (int count = team->thread_count; count <= thread;)
        atomic_compare_exchange_weak(&team->thread_count, &count, thread + 1);
}

/* A worker is told nothing of its graph, of which there may be several, but its node. */
static bool join_owner(const ggml_tensor *tensor, int thread) {
    pthread_rwlock_rdlock(&teams_lock);
    struct team *team = teams, *end = teams + MAX_ROUNDS_AT_ONCE;
    while (team < end && !(team->round && round_find(team->round, tensor, 0) >= 0)) team++;
    if (team < end) join(team, thread);
    pthread_rwlock_unlock(&teams_lock);
    return team < end;
}

static void begin_stretch(struct lane *lane, int node, int fused, int64_t start_ns) {
    if (lane->count == lane->capacity) {
        int capacity = 2 * lane->capacity + 256;
        struct stretch *stretches = realloc(lane->stretches, capacity * sizeof *stretches);
        if (!stretches) {
            lane->dropped++;
            lane->is_closed = true;
            return;
        }
        lane->stretches = stretches;
        lane->capacity = capacity;
    }
    lane->stretches[lane->count++] = (struct stretch){node, fused, .start_ns = start_ns};
    lane->is_closed = false;
}

static void note_release(struct lane *lane) {
    if (lane->count && !lane->stretches[lane->count - 1].end_ns)
        lane->stretches[lane->count - 1].end_ns = me.released_ns;
}

static void note_start(const int *thread, const ggml_tensor *tensor, const ggml_tensor *fused) {
    if (!is_member() && !join_owner(tensor, *thread)) return;
    struct round *round = me.team->round;
    int node = round_find(round, tensor, me.next_node);
    if (node < 0) return;
    if (!me.lane) {
        spool_drop(1);
        return;
    }
    if (!me.lane->is_closed && me.last_site) learn_closing(me.last_site);
    note_release(me.lane);
    me.next_node = node + 1;
    begin_stretch(me.lane, node, fused ? round_find(round, fused, node) : -1, now_ns());
}

static void note_arrival(struct lane *lane, void *site) {
    int64_t arrived_ns = now_ns();
    note_release(lane);
    if (lane->is_closed) begin_stretch(lane, -1, -1, me.released_ns);
    if (lane->is_closed) return;
    struct stretch *stretch = &lane->stretches[lane->count - 1];
    if (stretch->sync_ns) {
        stretch->inner_wait_ns += stretch->end_ns - stretch->sync_ns;
        stretch->inner_barriers++;
    }
    stretch->sync_ns = arrived_ns;
    stretch->end_ns = 0;
    lane->is_closed = is_closing(site);
    me.last_site = site;
}

/* Every thread asks this before every node that is not fused. Its number begins `params`. */
HOOK bool ggml_cpu_extra_compute_forward(const int *params, ggml_tensor *node) {
    note_start(params, node, NULL);
    return REAL(ggml_cpu_extra_compute_forward)(params, node);
}

HOOK void ggml_compute_forward_rms_norm_mul_fused(const int *params, ggml_tensor *norm,
                                                  ggml_tensor *mul) {
    note_start(params, norm, mul);
    REAL(ggml_compute_forward_rms_norm_mul_fused)(params, norm, mul);
}

HOOK void ggml_barrier(void *pool) {
    bool is_heard = is_member() && me.lane;
    if (is_heard) note_arrival(me.lane, __builtin_return_address(0));
    REAL(ggml_barrier)(pool);
    if (is_heard) me.released_ns = now_ns();
}

void lanes_open(struct round *round, int64_t fork_ns) {
    struct team *team = &teams[round->number];
    for (int thread = 0; thread < team->thread_count; thread++)
        if (team->lanes[thread]) team->lanes[thread]->count = team->lanes[thread]->dropped = 0;
    pthread_rwlock_wrlock(&teams_lock);
    team->round = round;
    team->thread_count = 0;
    team->session++;
    pthread_rwlock_unlock(&teams_lock);
    join(team, 0);
    me.released_ns = fork_ns;
}

struct lane **lanes_close(struct round *round, int *count) {
    struct team *team = &teams[round->number];
    pthread_rwlock_wrlock(&teams_lock);
    team->round = NULL;
    team->session++;
    pthread_rwlock_unlock(&teams_lock);
    *count = 0;
    for (int thread = 0; thread < team->thread_count; thread++) {
        struct lane *lane = team->lanes[thread];
        if (!lane || !lane->count) continue;
        note_release(lane); /* All leave the last barrier when the caller did. */
        if (lane->dropped) spool_drop(lane->dropped);
        team->used[(*count)++] = lane;
    }
    return team->used;
}

bool lanes_are_open(const struct round *round) { return teams[round->number].round; }

/* The threads that were at work in the parent do not exist in the child. */
static void forget_teams(void) {
    teams_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
    for (struct team *team = teams; team < teams + MAX_ROUNDS_AT_ONCE; team++)
        if (team->round && team->round != current_round) team->round = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_teams);
}
