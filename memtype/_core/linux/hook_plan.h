/* The sites of libc, ld.so and UCX: finding them, patching them, and checking that the patches are
 * still in place.
 *
 * A site is never restored, because another thread may be in the site's stub at any time. All but
 * the first function here run under mt_exclusively (hook_patchers.h). `reason` has MT_REASON_SIZE
 * bytes, and is filled in on a failure. */
#ifndef MT_HOOK_PLAN_H
#define MT_HOOK_PLAN_H

#include <stdbool.h>

#include "hook_code.h"
#include "hook_install.h"

/* Looks up libc's functions. It takes the loader's main lock, so call it first, outside
 * mt_exclusively. */
bool mt_plan_prepare(mt_entries entries, char *reason);

/* Whether any code of libc or ld.so is writable: 1, 0, or minus an errno value. */
int mt_plan_code_is_writable(void);

/* Patches every site that has its original bytes. */
mt_install_result mt_plan_apply(char *reason);

/* Patches only the sites in each loaded copy of UCX's libucm. That library needs patching because,
 * in UCX 1.13, it makes the brk system call without going through libc. */
bool mt_plan_apply_to_ucx(char *reason);

/* Whether each site is still patched, or lies in a function that another library has taken over.
 * Such a library usually makes the call through syscall(), which has a site of its own. */
bool mt_plan_stands(void);

/* Whether the hooks will still see the system calls of each function that has a new detour
 * (hook_detours.h). False if such a detour may contain its own system-call instruction. Call this
 * only while libc's code is read-only, since otherwise a jump could be half written. */
bool mt_plan_new_detours_are_heard(void);

#endif
