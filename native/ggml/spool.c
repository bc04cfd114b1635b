#include "spool.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "plan.h"

enum { KEPT_PLANS = 16 };
enum record_kind { PLAN_RECORD = 1, ROUND_RECORD, NOTICE_RECORD };

/* The file begins with this. It is rewritten in place, which works even on a full disk. */
struct header {
    int64_t pid, dropped_events, error_number;
};

static char folder[PATH_MAX - 64];
static int64_t max_bytes = INT64_MAX;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct spool {
    char path[PATH_MAX];
    int file;
    struct stat identity;
    struct header header;
    int64_t size_bytes;
    uint64_t plans[KEPT_PLANS];
    int plan_count;
} spool;

static void start_anew(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    spool = (struct spool){0};
}

__attribute__((constructor)) static void read_settings(void) {
    const char *place = getenv("OPSCOPE_GGML_SPOOL"), *cap = getenv("OPSCOPE_GGML_MAX_BYTES");
    snprintf(folder, sizeof folder, "%s", place ? place : "");
    if (cap) max_bytes = atoll(cap);
    struct rlimit limit; /* Passing it would kill the program. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < (rlim_t)max_bytes)
        max_bytes = limit.rlim_cur;
    pthread_atfork(NULL, NULL, start_anew);
}

bool spool_is_on(void) { return folder[0]; }

static void write_header(int file) {
    if (pwrite(file, &spool.header, sizeof spool.header, 0) < 0 && !spool.header.error_number)
        spool.header.error_number = errno;
}

/* A program may close descriptors that it does not know, and use their numbers again. */
static bool is_still_open(void) {
    struct stat found;
    return !fstat(spool.file, &found) && found.st_ino == spool.identity.st_ino &&
           found.st_dev == spool.identity.st_dev;
}

static int open_spool(void) {
    if (spool.path[0] && !is_still_open()) spool.file = open(spool.path, O_WRONLY | O_CLOEXEC);
    if (spool.path[0]) return spool.file;
    spool.header.pid = getpid();
    spool.size_bytes = sizeof spool.header;
    snprintf(spool.path, sizeof spool.path, "%s/%020lld-%d.spool", folder, (long long)now_ns(),
             (int)getpid());
    spool.file = open(spool.path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (spool.file >= 0 && !fstat(spool.file, &spool.identity)) write_header(spool.file);
    return spool.file;
}

/* After one failure nothing more is added, so that the file has no holes. */
static bool append(enum record_kind kind, const void *head, size_t head_bytes, const void *body,
                   size_t body_bytes) {
    if (spool.header.error_number) return false;
    uint32_t frame[] = {kind, head_bytes + body_bytes};
    struct iovec parts[] = {{frame, sizeof frame}, {(void *)head, head_bytes},
                            {(void *)body, body_bytes}};
    ssize_t size_bytes = sizeof frame + frame[1], written = -1;
    int file = open_spool();
    if (file >= 0 && size_bytes > max_bytes - spool.size_bytes)
        errno = EFBIG;
    else if (file >= 0)
        written = pwritev(file, parts, 3, spool.size_bytes);
    if (written == size_bytes) {
        spool.size_bytes += size_bytes;
    } else {
        spool.header.error_number = written < 0 ? errno : ENOSPC;
        host_say("%s: %s; the program runs on, and later events are dropped and counted",
                 spool.path, strerror(spool.header.error_number));
    }
    return written == size_bytes;
}

static void count_dropped(size_t events) {
    spool.header.dropped_events += events;
    int file = open_spool();
    if (file >= 0) write_header(file);
}

/* The place of the round's plan among those that the reader keeps, or -1. */
static int32_t place_plan(const struct round *round, uint64_t fingerprint) {
    for (int32_t place = 0; place < KEPT_PLANS && place < spool.plan_count; place++)
        if (spool.plans[place] == fingerprint) return place;
    char *notes = NULL;
    size_t size_bytes = 0;
    FILE *out = spool.header.error_number ? NULL : open_memstream(&notes, &size_bytes);
    if (!out) return -1;
    plan_write(round, out);
    int32_t place = spool.plan_count % KEPT_PLANS;
    bool is_whole = !ferror(out);
    is_whole &= !fclose(out);
    is_whole = is_whole && append(PLAN_RECORD, &place, sizeof place, notes, size_bytes);
    free(notes);
    if (!is_whole) return -1;
    spool.plans[place] = fingerprint;
    spool.plan_count++;
    return place;
}

void spool_write(struct round *round) {
    if (!spool_is_on()) return;
    uint64_t fingerprint = plan_fingerprint(round);
    pthread_mutex_lock(&lock);
    round->facts.plan = place_plan(round, fingerprint);
    if (round->facts.plan < 0 ||
        !append(ROUND_RECORD, &round->facts, sizeof round->facts, round->samples,
                round->sample_count * sizeof *round->samples)) {
        size_t events = 0;
        for (size_t index = 0; index < round->sample_count; index++)
            events += round->samples[index].state != FUSED;
        count_dropped(events);
    }
    pthread_mutex_unlock(&lock);
}

void spool_drop(size_t events) {
    pthread_mutex_lock(&lock);
    if (spool_is_on())
        count_dropped(events);
    else
        host_say("%zu events were dropped for lack of room", events);
    pthread_mutex_unlock(&lock);
}

void spool_notice(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    host_say("%s", text);
    pthread_mutex_lock(&lock);
    if (spool_is_on()) append(NOTICE_RECORD, text, strlen(text), NULL, 0);
    pthread_mutex_unlock(&lock);
}
