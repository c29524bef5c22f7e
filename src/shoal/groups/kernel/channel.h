/* Collectives between the processes that map one region of memory.
 *
 * Everything proceeds in rounds. In a round each rank writes its own buffer, announces the round
 * with the key of the call it is in, waits for the others' announcements, and reads their buffers.
 * A rank has two buffers and alternates between them, so one wait a round is enough: nobody can
 * announce round r + 1 before it has finished with the others' buffers of round r.
 *
 * Callers' data stay in private memory and stream through the buffers, which fit in the cache.
 */
#ifndef SHOAL_CHANNEL_H
#define SHOAL_CHANNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_RANKS = 1024 };

enum outcome {
    DONE,
    MISMATCH,  /* Keys differ. Every rank sees this, and no data have changed. */
    ABANDONED, /* `keep_waiting` gave up. The channel is of no further use. */
};

struct channel {
    struct region *region; /* `region_bytes(size)` bytes, page-aligned and at first zero. */
    int rank, size;
    int64_t spin_ns; /* How long to poll before sleeping. */
    /* Called some twenty times a second during a wait, and after a signal. */
    bool (*keep_waiting)(struct channel *, double seconds_waited);
    /* If set, called once, while the next announcement is on its way to the other cores. */
    void (*after_announcing)(struct channel *);
    uint64_t round;    /* The last that this rank announced; at first 0. */
    int idle_yields;   /* How many yields in a row found nothing else to run. */
    int64_t waited_ns; /* In all, for other ranks to arrive. */
};

/* A stretch of the caller's memory. `root` matters to `channel_broadcast` alone. */
struct segment {
    char *data;
    size_t bytes, root;
};

/* Reduce `n >= 2` arrays of `bytes` bytes, first to last, into both `out` and `copy`.
 * `out` may be one of the sources, and `copy` may be `out`. */
typedef void combine_fn(void *out, void *copy, const char *const *sources, int n, size_t bytes);

/* What a collective works on. Ranks that give the same key must give segments of the same sizes. */
struct operands {
    uint64_t key;
    const struct segment *segments;
    size_t count;
    combine_fn *combine;
};

/* A step of the hash that keys are made with. */
static inline uint64_t hash_combine(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}

size_t region_bytes(int size);

/* Say that this rank will take part in nothing more. */
void channel_leave(struct channel *);

/* '+' if `rank` has reached the round that this rank is in; else 'x' if it has left, or '?'. */
char channel_state(const struct channel *, int rank);

/* Send up to `PAYLOAD_BYTES`, which all can read with `channel_payload` until their next call. */
enum { PAYLOAD_BYTES = 4096 };
enum outcome channel_all_gather(struct channel *, uint64_t key, const char *payload, size_t bytes);
const char *channel_payload(const struct channel *, int rank, size_t *bytes);

/* Replace the segments by their combination over all ranks. */
enum outcome channel_reduce(struct channel *, struct operands);

/* The second of two segments has a part for each rank. Fill the first with the combination of all
 * ranks' parts for this one. */
enum outcome channel_reduce_scatter(struct channel *, struct operands);

/* Copy each segment from its root to all other ranks. All roots send at once. */
enum outcome channel_broadcast(struct channel *, struct operands);

#endif
