/* One replica's rows of the dropout mask, or the fractions, that torch would draw for the whole batch.
 *
 * On a CPU, torch takes two words of its Mersenne Twister for each element, in order. The other
 * replicas' words need only be passed over, which costs far less than to use them.
 * _twister.pyi documents the one function. Stable ABI, and no link to torch. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <math.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum { WORDS = 624, LAG = 397, CHUNK = 1024 };

/* The start of what `torch.get_rng_state()` returns. */
struct saved {
    uint64_t seed;
    int32_t left, is_seeded;
    uint64_t next, words[WORDS];
};

struct twister {
    uint32_t words[WORDS];
    int64_t used;
};

/* The whole mask is `blocks` runs, each of which has every replica's elements in turn. */
struct part {
    long long blocks, before, own, after;
};

INLINE uint32_t successor(uint32_t word, uint32_t next, uint32_t far) {
    uint32_t joined = (word & 0x80000000) | (next & 0x7fffffff);
    return far ^ joined >> 1 ^ (next & 1 ? 0x9908b0df : 0);
}

INLINE void refill(uint32_t *w) {
    for (int i = 0; i < WORDS - LAG; i++) w[i] = successor(w[i], w[i + 1], w[i + LAG]);
    for (int i = WORDS - LAG; i < WORDS - 1; i++)
        w[i] = successor(w[i], w[i + 1], w[i + LAG - WORDS]);
    w[WORDS - 1] = successor(w[WORDS - 1], w[0], w[LAG - 1]);
}

INLINE uint32_t tempered(uint32_t word) {
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680;
    word ^= word << 15 & 0xefc60000;
    return word ^ word >> 18;
}

/* Use up `count` words, and write them to `out` unless that is NULL. */
INLINE void take(struct twister *twister, int64_t count, uint32_t *restrict out) {
    while (count > 0) {
        if (twister->used == WORDS) {
            refill(twister->words);
            twister->used = 0;
        }
        int64_t here = WORDS - twister->used < count ? WORDS - twister->used : count;
        for (int64_t i = 0; out && i < here; i++)
            out[i] = tempered(twister->words[twister->used + i]);
        out = out ? out + here : NULL;
        twister->used += here;
        count -= here;
    }
}

/* Two words make a `fraction` of 53 bits, and that makes an element. */
#define WRITE(type, element)                                                            \
    for (int64_t i = 0; i < count; i++) {                                               \
        int64_t fraction = (int64_t)(words[2 * i] & 0x1fffff) << 32 | words[2 * i + 1]; \
        ((type *)out)[i] = (type)(element);                                             \
    }
#define MASK(type) WRITE(type, fraction < limit ? one : 0)

/* A mask's element is `one` if its fraction is below `limit`. With no `one`, write the fractions. */
FOR_EACH_CPU static void fill(struct twister *twister, struct part part, int64_t limit,
                              uint64_t one, int width, char *out) {
    uint32_t words[2 * CHUNK];
    for (int64_t block = 0; block < part.blocks; block++) {
        take(twister, 2 * part.before, NULL);
        for (int64_t rest = part.own; rest > 0; rest -= CHUNK) {
            int64_t count = rest < CHUNK ? rest : CHUNK;
            take(twister, 2 * count, words);
            switch (one ? width : 0) {
                case 0: WRITE(double, fraction * 0x1p-53) break;
                case 1: MASK(uint8_t) break;
                case 2: MASK(uint16_t) break;
                case 4: MASK(uint32_t) break;
                default: MASK(uint64_t)
            }
            out += count * width;
        }
        take(twister, 2 * part.after, NULL);
    }
}

static PyObject *bernoulli(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long state, out, one;
    struct part part;
    double chance;
    int width;
    if (!PyArg_ParseTuple(args, "KK(LLLL)dKi", &state, &out, &part.blocks, &part.before, &part.own,
                          &part.after, &chance, &one, &width))
        return NULL;
    struct saved *saved = (struct saved *)(uintptr_t)state;
    struct twister twister = {.used = WORDS + 1 - saved->left};
    for (int i = 0; i < WORDS; i++) twister.words[i] = (uint32_t)saved->words[i];
    fill(&twister, part, (int64_t)ceil(ldexp(chance, 53)), one, width, (char *)(uintptr_t)out);
    for (int i = 0; i < WORDS; i++) saved->words[i] = twister.words[i];
    saved->next = (uint64_t)twister.used;
    saved->left = (int32_t)(WORDS + 1 - twister.used);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"bernoulli", bernoulli, METH_VARARGS, NULL}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_twister", .m_methods = functions,
};

PyMODINIT_FUNC PyInit__twister(void) { return PyModule_Create(&definition); }
