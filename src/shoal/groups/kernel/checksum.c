#include "checksum.h"

#include <string.h>

#include "channel.h"
#include "arithmetic.h"

/* Each word is mixed with a key that depends on its position, and adds the product of its halves to
 * the sum, as in the NH hash. It adds itself too, so that a half of zero cannot hide the other. */
INLINE uint64_t term(uint64_t word, uint64_t key) {
    uint64_t mixed = word ^ key;
    return (uint64_t)(uint32_t)mixed * (uint32_t)(mixed >> 32) + (word << 32 | word >> 32);
}

VECTORISED uint64_t checksum(uint64_t seed, const char *data, size_t bytes) {
    uint64_t sum = 0, key = 0x243f6a8885a308d3u, word;
    size_t words = bytes / sizeof word;
    for (size_t i = 0; i < words; i++, key += 0x9e3779b97f4a7c15u) {
        memcpy(&word, data + i * sizeof word, sizeof word);
        sum += term(word, key);
    }
    word = 0;
    if (bytes % sizeof word) memcpy(&word, data + words * sizeof word, bytes % sizeof word);
    return hash_combine(hash_combine(seed, bytes), sum + term(word, key));
}
