/* What the C stress programs share. Each is given a number of rounds, and exits 1 at a failed
 * check. */
#ifndef STRESS_H
#define STRESS_H

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../check.h"

/* Relaxed, so that the harness gives ThreadSanitizer no ordering that the code under test lacks. */
#define PEEK(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define TALLY(variable) atomic_fetch_add_explicit(&(variable), 1, memory_order_relaxed)

#define READERS 3

static uint64_t rounds;
static _Atomic bool writers_done;

static inline uint64_t draw(uint64_t *seed, uint64_t below)
{
    *seed = *seed * 6364136223846793005ull + 1442695040888963407ull;
    return (*seed >> 33) % below;
}

/* Runs the writers to their end, and the readers until then. Each is given its number. */
static inline void race(char **argv, void *(*writer)(void *), unsigned writers,
                        void *(*reader)(void *))
{
    pthread_t threads[READERS + 8];
    rounds = strtoull(argv[1], NULL, 10);
    for (uintptr_t i = 0; i < READERS + writers; i++)
        CHECK(!pthread_create(&threads[i], NULL, i < READERS ? reader : writer,
                              (void *)(i < READERS ? i : i - READERS)));
    for (unsigned i = READERS + writers; i--;) {
        if (i == READERS - 1)
            atomic_store(&writers_done, true);
        CHECK(!pthread_join(threads[i], NULL));
    }
}

#endif
