/* A 64-bit checksum that reads memory as fast as the caches deliver it. */
#ifndef SHOAL_CHECKSUM_H
#define SHOAL_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* Of `bytes` bytes, and of whatever `seed` is the checksum of. Every processor gives the same. */
uint64_t checksum(uint64_t seed, const char *data, size_t bytes);

#endif
