#include "allocations.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "hooks.h"

/* Freeing is not told the size, so each live block is kept in a table with linear probing. */
typedef struct {
    void *address;
    size_t size;
} Block;

static Block *blocks;
static size_t capacity, count;
static bool is_counting;
static _Atomic int64_t live, peak;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static size_t home_of(const void *address) {
    return (size_t)((uintptr_t)address * 0x9E3779B97F4A7C15u >> 32) & (capacity - 1);
}

static size_t slot_of(const void *address) {
    size_t slot = home_of(address);
    while (blocks[slot].address && blocks[slot].address != address) slot = (slot + 1) & (capacity - 1);
    return slot;
}

static bool grow(void) {
    Block *old = blocks;
    size_t old_capacity = capacity, wanted = capacity ? 2 * capacity : 256;
    Block *larger = calloc(wanted, sizeof(Block));
    if (!larger) return false;
    blocks = larger, capacity = wanted;
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i].address) blocks[slot_of(old[i].address)] = old[i];
    free(old);
    return true;
}

static void forget(const void *address) {
    size_t gap = count ? slot_of(address) : 0, mask = capacity - 1;
    if (!count || !blocks[gap].address) return;
    live -= (int64_t)blocks[gap].size;
    count--;
    /* Close the gap, or the blocks that were pushed past it could not be found. */
    for (size_t next = (gap + 1) & mask; blocks[next].address; next = (next + 1) & mask) {
        if (((next - home_of(blocks[next].address)) & mask) < ((next - gap) & mask)) continue;
        blocks[gap] = blocks[next];
        gap = next;
    }
    blocks[gap].address = NULL;
}

void *on_allocate(size_t size) {
    void *address = REAL(ALLOCATE, void *(*)(size_t))(size);
    lock();
    if (address && is_counting && (2 * count < capacity || grow())) {
        forget(address); /* In case it was freed behind our back. */
        blocks[slot_of(address)] = (Block){address, size};
        count++;
        if ((live += (int64_t)size) > peak) peak = live;
    }
    unlock();
    return address;
}

void on_release(void *address) {
    lock();
    forget(address);
    unlock();
    REAL(RELEASE, void (*)(void *))(address);
}

static void survive_forks(void) { pthread_atfork(lock, unlock, unlock); }

void allocations_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, survive_forks);
    lock();
    is_counting = true;
    unlock();
}

void allocations_stop(void) {
    lock();
    free(blocks);
    blocks = NULL, capacity = count = 0, is_counting = false;
    live = 0;
    peak = 0;
    unlock();
}

int64_t allocations_live(void) { return live; }
void allocations_reset_peak(void) { atomic_store_explicit(&peak, live, memory_order_relaxed); }
int64_t allocations_peak(void) { return peak; }
