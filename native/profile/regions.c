#include "regions.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "clock.h"
#include "hooks.h"

typedef void (*Parallel)(void (*)(void *), void *, unsigned, unsigned);

typedef struct {
    Share *shares;
    size_t count, capacity, limit, listeners;
    int64_t regions, dropped;
    bool in_region;
    Share *working_on; /* NULL in a nested region, whose barriers are not the team's */
} Log;

typedef struct {
    void (*body)(void *);
    void *data;
    Share *shares;
    size_t room;
} Team;

static _Thread_local Log own_log;
static pthread_key_t freed_at_exit;
static pthread_once_t key_made = PTHREAD_ONCE_INIT;

static void make_key(void) { pthread_key_create(&freed_at_exit, free); }

static bool make_room(Log *log, size_t more) {
    size_t needed = log->count + more;
    if (needed > log->limit) return false;
    if (needed <= log->capacity) return true;
    size_t capacity = 2 * needed < log->limit ? 2 * needed : log->limit;
    Share *shares = aligned_alloc(sizeof(Share), capacity * sizeof(Share));
    if (!shares) return false;
    if (log->count) memcpy(shares, log->shares, log->count * sizeof(Share));
    free(log->shares);
    log->shares = shares, log->capacity = capacity;
    pthread_once(&key_made, make_key);
    pthread_setspecific(freed_at_exit, shares);
    return true;
}

static void run_share(void *argument) {
    const Team *team = argument;
    size_t thread = (size_t)REAL(THREAD_NUMBER, int (*)(void))();
    Share spare, *share = thread < team->room ? &team->shares[thread] : &spare;
    *share = (Share){.thread = (int64_t)thread, .start_ns = now_ns()};
    own_log.working_on = share;
    team->body(team->data);
    own_log.working_on = NULL;
    share->sync_ns = now_ns();
}

static void run_recorded(Log *log, Team *team, unsigned threads, unsigned flags) {
    for (size_t i = 0; i < team->room; i++) team->shares[i].start_ns = 0;
    int64_t fork_ns = now_ns();
    REAL(PARALLEL, Parallel)(run_share, team, threads, flags);
    /* The closing barrier is inside the runtime, so only the caller's release can be seen. */
    int64_t end_ns = now_ns();
    /* The runtime may have given fewer threads than were asked for. */
    for (size_t i = 0; i < team->room && team->shares[i].start_ns; i++, log->count++) {
        Share *share = &team->shares[i];
        share->region = log->regions, share->fork_ns = fork_ns, share->end_ns = end_ns;
    }
    log->regions++;
}

void on_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    Log *log = &own_log;
    size_t room = threads ? threads : (size_t)REAL(MAX_THREADS, int (*)(void))();
    /* A team of one is serial work, and a region inside it may still get threads. */
    bool is_wanted = log->listeners && !log->in_region && room > 1;
    if (is_wanted && make_room(log, room)) {
        log->in_region = true;
        run_recorded(log, &(Team){body, data, log->shares + log->count, room}, threads, flags);
        log->in_region = false;
        return;
    }
    if (is_wanted) log->dropped += (int64_t)room;
    Share *outer = log->working_on;
    bool was_in_region = log->in_region;
    log->working_on = NULL, log->in_region |= room > 1;
    REAL(PARALLEL, Parallel)(body, data, threads, flags);
    log->working_on = outer, log->in_region = was_in_region;
}

static void wait_at(int hook) {
    Share *share = own_log.working_on;
    int64_t arrived_ns = share ? now_ns() : 0;
    REAL(hook, void (*)(void))();
    if (!share) return;
    share->inner_wait_ns += now_ns() - arrived_ns;
    share->inner_barriers++;
}

void on_barrier(void) { wait_at(BARRIER); }
void on_loop_end(void) { wait_at(LOOP_END); }
void on_sections_end(void) { wait_at(SECTIONS_END); }

Bookmark regions_listen(size_t max_shares) {
    Log *log = &own_log;
    if (!log->listeners++) log->count = 0, log->limit = max_shares;
    return (Bookmark){log->count, log->regions, log->dropped};
}

Heard regions_collect(Bookmark since) {
    Log *log = &own_log;
    if (!log->listeners || since.count > log->count) return (Heard){0};
    log->listeners--;
    const Share *shares = log->shares ? log->shares + since.count : NULL;
    return (Heard){shares, log->count - since.count, since.regions, log->dropped - since.dropped};
}
