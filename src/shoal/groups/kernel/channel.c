#define _GNU_SOURCE
#include "channel.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    LINE = 128, /* A cache line on Apple's Arm; a prefetched pair of them on x86. */
    BUFFER_BYTES = 256 << 10,
    DIRECT_BYTES = 16 << 10, /* Up to this much in all, reading everything beats a second round. */
    BLIND_POLLS = 64,        /* Before a look at the clock, which takes longer than a poll. */
    YIELD_AFTER_NS = 20000,
    MOST_DOUBLINGS = 6, /* Of YIELD_AFTER_NS, while yields find nothing else to run. */
    SLEEP_NS = 50000000,
};
_Static_assert(BUFFER_BYTES / MAX_RANKS >= LINE, "every rank needs a cell in a buffer");

/* The header shares a cache line with the first bytes of data: a small call costs one transfer. */
struct buffer {
    alignas(LINE) _Atomic uint64_t round;
    uint64_t key, payload_bytes;
    alignas(32) char small[LINE - 32];
    char data[BUFFER_BYTES];
};

struct region {
    alignas(LINE) _Atomic uint32_t generation; /* The futex; it changes when a round is complete. */
    _Atomic uint32_t sleepers;
    alignas(LINE) _Atomic bool left[MAX_RANKS];
    struct buffer buffers[][2];
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static struct buffer *buffer_of(const struct channel *c, int rank, uint64_t round) {
    return &c->region->buffers[rank][round & 1];
}

/* Where a rank puts a message that takes a single round. */
static char *message_of(const struct channel *c, int rank, uint64_t round, size_t bytes) {
    struct buffer *buffer = buffer_of(c, rank, round);
    return bytes <= sizeof buffer->small ? buffer->small : buffer->data;
}

size_t region_bytes(int size) { return sizeof(struct region) + sizeof(struct buffer) * 2 * size; }

void channel_leave(struct channel *c) { atomic_store(&c->region->left[c->rank], true); }

/* ---- Rounds ---- */

static bool has_arrived(const struct channel *c, int rank) {
    return atomic_load(&buffer_of(c, rank, c->round)->round) == c->round;
}

char channel_state(const struct channel *c, int rank) {
    bool has_left = atomic_load(&c->region->left[rank]); /* First: it may arrive and then leave. */
    return has_arrived(c, rank) ? '+' : has_left ? 'x' : '?';
}

static bool all_arrived(const struct channel *c) {
    for (int rank = 0; rank < c->size; rank++)
        if (!has_arrived(c, rank)) return false;
    return true;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Sleep until the round is complete; false if a signal or the time limit came first.
 * The atomics are sequentially consistent, so either we see the last rank arrive or it sees us. */
static bool sleep_on_futex(struct channel *c) {
    struct timespec limit = {.tv_nsec = SLEEP_NS};
    atomic_fetch_add(&c->region->sleepers, 1);
    uint32_t seen = atomic_load(&c->region->generation);
    bool woken = all_arrived(c) ||
                 !syscall(SYS_futex, &c->region->generation, FUTEX_WAIT, seen, &limit, NULL, 0) ||
                 errno == EAGAIN;
    atomic_fetch_sub(&c->region->sleepers, 1);
    return woken;
}

/* The rank we wait for may need this very core. But a trip through the system slows the code that
 * follows it, so each yield that finds nothing else to run doubles the time to the next. */
static void yield_core(struct channel *c) {
    int64_t start = now_ns();
    sched_yield();
    if (now_ns() - start > YIELD_AFTER_NS) c->idle_yields = 0;
    else if (c->idle_yields < MOST_DOUBLINGS) c->idle_yields++;
}

static bool await_all(struct channel *c) {
    for (int poll = 0; c->spin_ns && poll < BLIND_POLLS; poll++) {
        if (all_arrived(c)) return true;
        relax();
    }
    int64_t start = now_ns(), waited = 0;
    for (; !all_arrived(c); waited = now_ns() - start) {
        if (waited >= c->spin_ns) {
            if (!sleep_on_futex(c) && !c->keep_waiting(c, (now_ns() - start) * 1e-9)) return false;
        } else if (waited >= YIELD_AFTER_NS << c->idle_yields) {
            yield_core(c);
        } else {
            relax();
        }
    }
    c->waited_ns += waited;
    return true;
}

/* Announce what this rank wrote for the next round, and wait until all have. */
static enum outcome advance(struct channel *c, uint64_t key) {
    struct buffer *mine = buffer_of(c, c->rank, ++c->round);
    mine->key = key;
    atomic_store(&mine->round, c->round);
    if (c->after_announcing) c->after_announcing(c);
    c->after_announcing = NULL;
    if (!all_arrived(c)) {
        if (!await_all(c)) return ABANDONED;
    } else if (atomic_load(&c->region->sleepers)) {
        atomic_fetch_add(&c->region->generation, 1);
        syscall(SYS_futex, &c->region->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
    for (int rank = 0; rank < c->size; rank++)
        if (buffer_of(c, rank, c->round)->key != key) return MISMATCH;
    return DONE;
}

enum outcome channel_all_gather(struct channel *c, uint64_t key, const char *payload,
                                size_t bytes) {
    buffer_of(c, c->rank, c->round + 1)->payload_bytes = bytes;
    memcpy(message_of(c, c->rank, c->round + 1, bytes), payload, bytes);
    return advance(c, key);
}

const char *channel_payload(const struct channel *c, int rank, size_t *bytes) {
    *bytes = smaller(buffer_of(c, rank, c->round)->payload_bytes, PAYLOAD_BYTES);
    return message_of(c, rank, c->round, *bytes);
}

/* ---- Segments, read as one stream ---- */

struct cursor {
    const struct segment *at, *end;
    size_t offset;
    size_t root; /* Segments of other roots are passed over. */
};

static struct cursor cursor_over(struct operands of, int root) {
    return (struct cursor){of.segments, of.segments + of.count, 0, root};
}

/* Step over the next contiguous stretch, of at most `limit` bytes. Its length is 0 at the end. */
static size_t take(struct cursor *cursor, size_t limit, char **data) {
    for (; cursor->at < cursor->end; cursor->at++, cursor->offset = 0) {
        size_t left = cursor->at->bytes - cursor->offset;
        if (left == 0 || cursor->at->root != cursor->root) continue;
        size_t bytes = smaller(left, limit);
        *data = cursor->at->data + cursor->offset;
        cursor->offset += bytes;
        return bytes;
    }
    return 0;
}

static void skip(struct cursor *cursor, size_t bytes) {
    char *data;
    for (size_t n; (n = take(cursor, bytes, &data));) bytes -= n;
}

static void send(struct cursor *cursor, char *shared, size_t bytes) {
    char *data;
    for (size_t n; (n = take(cursor, bytes, &data)); shared += n, bytes -= n)
        memcpy(shared, data, n);
}

static void receive(struct cursor *cursor, const char *shared, size_t bytes) {
    char *data;
    for (size_t n; (n = take(cursor, bytes, &data)); shared += n, bytes -= n)
        memcpy(data, shared, n);
}

/* Combine the next `bytes` in place with the other ranks' `sources`, and into `copy` if given.
 * Returns how many there were. */
static size_t reduce_next(const struct channel *c, struct cursor *cursor, const char **sources,
                          char *copy, size_t bytes, combine_fn *combine) {
    char *data;
    size_t done = 0;
    for (size_t n; (n = take(cursor, bytes - done, &data)); done += n) {
        sources[c->rank] = data;
        combine(data, copy ? copy + done : data, sources, c->size, n);
        for (int rank = 0; rank < c->size; rank++) sources[rank] += n;
    }
    return done;
}

/* ---- Collectives ---- */

/* One round: every rank combines everything. */
static enum outcome reduce_directly(struct channel *c, struct operands of, size_t bytes) {
    struct cursor outgoing = cursor_over(of, 0), combining = outgoing;
    send(&outgoing, message_of(c, c->rank, c->round + 1, bytes), bytes);
    enum outcome outcome = advance(c, of.key);
    if (outcome != DONE) return outcome;
    const char *sources[MAX_RANKS];
    for (int rank = 0; rank < c->size; rank++) sources[rank] = message_of(c, rank, c->round, bytes);
    reduce_next(c, &combining, sources, NULL, bytes, of.combine);
    return DONE;
}

/* The cell that this rank combines in this round, in the buffer of `rank`. */
static char *cell_of(const struct channel *c, int rank, size_t cell) {
    return buffer_of(c, rank, c->round)->data + c->rank * cell;
}

/* A pipeline over chunks of one cell a rank. Rank r combines cell r of every buffer, and leaves the
 * result in its place, for the buffer's owner to collect a round later. So each cache line goes to
 * another core and back once. Results in a buffer of their own would double that traffic. */
static enum outcome reduce_in_cells(struct channel *c, struct operands of, size_t bytes) {
    size_t size = c->size, me = c->rank;
    size_t cell = smaller(BUFFER_BYTES / size, bytes / size + LINE) / LINE * LINE;
    size_t chunks = (bytes + cell * size - 1) / (cell * size);
    struct cursor outgoing = cursor_over(of, 0), combining = outgoing, incoming = outgoing;
    const char *sources[MAX_RANKS];

    for (size_t chunk = 0; chunk <= chunks; chunk++) {
        for (size_t rank = 0; rank < size; rank++) {
            if (rank == me) skip(&outgoing, cell);
            else send(&outgoing, buffer_of(c, me, c->round + 1)->data + rank * cell, cell);
        }
        enum outcome outcome = advance(c, of.key);
        if (outcome != DONE) return outcome;

        for (size_t rank = 0; rank < size; rank++) sources[rank] = cell_of(c, rank, cell);
        char *result = cell_of(c, (me + 1) % size, cell);
        skip(&combining, me * cell);
        size_t combined = reduce_next(c, &combining, sources, result, cell, of.combine);
        skip(&combining, (size - me - 1) * cell);
        for (size_t next = 2; next < size; next++)
            memcpy(cell_of(c, (me + next) % size, cell), result, combined);

        for (size_t rank = 0; chunk > 0 && rank < size; rank++) {
            if (rank == me) skip(&incoming, cell);
            else receive(&incoming, buffer_of(c, me, c->round - 1)->data + rank * cell, cell);
        }
    }
    return DONE;
}

enum outcome channel_reduce(struct channel *c, struct operands of) {
    size_t bytes = 0;
    for (size_t i = 0; i < of.count; i++) bytes += of.segments[i].bytes;
    return (bytes * c->size <= DIRECT_BYTES ? reduce_directly : reduce_in_cells)(c, of, bytes);
}

enum outcome channel_reduce_scatter(struct channel *c, struct operands of) {
    struct segment output = of.segments[0], input = of.segments[1];
    size_t cell = BUFFER_BYTES / c->size / LINE * LINE, done = 0;
    const char *sources[MAX_RANKS];
    do {
        size_t bytes = smaller(cell, output.bytes - done);
        char *outgoing = buffer_of(c, c->rank, c->round + 1)->data;
        for (int rank = 0; rank < c->size; rank++) {
            sources[rank] = input.data + rank * output.bytes + done;
            if (rank != c->rank) memcpy(outgoing + rank * cell, sources[rank], bytes);
        }
        enum outcome outcome = advance(c, of.key);
        if (outcome != DONE) return outcome;
        for (int rank = 0; rank < c->size; rank++)
            if (rank != c->rank) sources[rank] = cell_of(c, rank, cell);
        of.combine(output.data + done, output.data + done, sources, c->size, bytes);
    } while ((done += cell) < output.bytes);
    return DONE;
}

enum outcome channel_broadcast(struct channel *c, struct operands of) {
    struct cursor cursors[MAX_RANKS];
    size_t totals[MAX_RANKS], longest = 0, sent = 0;
    for (int rank = 0; rank < c->size; rank++) {
        cursors[rank] = cursor_over(of, rank);
        totals[rank] = 0;
    }
    for (size_t i = 0; i < of.count; i++) {
        size_t total = totals[of.segments[i].root] += of.segments[i].bytes;
        if (total > longest) longest = total;
    }
    do {
        send(&cursors[c->rank], buffer_of(c, c->rank, c->round + 1)->data, BUFFER_BYTES);
        enum outcome outcome = advance(c, of.key);
        if (outcome != DONE) return outcome;
        for (int rank = 0; rank < c->size; rank++)
            if (rank != c->rank)
                receive(&cursors[rank], buffer_of(c, rank, c->round)->data, BUFFER_BYTES);
    } while ((sent += BUFFER_BYTES) < longest);
    return DONE;
}
