/* What loops over tensors' elements have in common: vectorising, and 16-bit floats. */
#ifndef SHOAL_ARITHMETIC_H
#define SHOAL_ARITHMETIC_H

#include <stdint.h>
#include <string.h>

/* The loops are plain C for the compiler to vectorise; the loader picks the widest build that the
 * processor runs. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* Arrays coincide exactly or not at all, so no iteration depends on another. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define INLINE static inline __attribute__((always_inline))

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Shift right by `by` bits, rounding to nearest and ties to even. */
INLINE uint32_t round_off(uint32_t bits, int by) {
    return (bits + (1u << (by - 1)) - 1 + (bits >> by & 1)) >> by;
}

INLINE float from_bf16(uint16_t half) { return from_bits((uint32_t)half << 16); }

INLINE uint16_t to_bf16(float value) {
    return value != value ? 0x7fc0 : round_off(to_bits(value), 16);
}

/* A half has 13 fewer mantissa bits than a float, and an exponent bias that is 112 smaller. */
INLINE float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t subnormal = to_bits((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    return from_bits((uint32_t)(half & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

INLINE uint16_t to_f16(float value) {
    uint32_t magnitude = to_bits(value) & 0x7fffffffu;
    /* Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so this addition rounds. */
    uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    uint32_t normal = round_off(magnitude - (112u << 23), 13);
    uint32_t half = magnitude < to_bits(0x1p-14f) ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return (to_bits(value) >> 16 & 0x8000u) | (value != value ? 0x7e00 : half);
}

#endif
