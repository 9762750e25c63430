/* What the hook (hook_patchers.c) shares with the code that installs and tests it. Every access is
 * sequentially consistent. */
#ifndef MT_HOOK_STATE_H
#define MT_HOOK_STATE_H

#include "hook_code.h"

enum { MT_LIBC_CODE, MT_LOADER_CODE, MT_WATCHED_CODE };

typedef struct {
    /* The code of libc and ld.so. Set once, before the first site is patched. */
    mt_range code[MT_WATCHED_CODE];
    _Atomic unsigned sites; /* patched so far */

    /* A "disturbance" is a hooked call on the pages of `code`. Another library's patch begins and
     * ends with such a call. After a disturbance, the hooks take no new watch until they have been
     * tested again. */
    _Atomic uint64_t disturbances; /* starts at 1 */
    _Atomic uint64_t tested;       /* `disturbances`, as it was before the last test that passed */
    /* Whether caches may be relying on the hooks. A test that passes sets it, and mt_report_loss
     * clears it. */
    _Atomic bool relied_on;

    _Atomic uint64_t code_count; /* mt_code_count */

    _Atomic bool testing;
    /* The address that the self-test is probing, or 0. A hooked call on that address sets
     * `probe_heard`. */
    _Atomic uint64_t probe;
    _Atomic bool probe_heard;
} mt_hook_state;

extern mt_hook_state mt_hooks __attribute__((visibility("hidden")));

#endif
