/* How the hooks track changes to the process's code: other libraries' patches to libc, and newly
 * mapped code. */
#ifndef MT_HOOK_PATCHERS_H
#define MT_HOOK_PATCHERS_H

#include "hook_changes.h"

/* Makes a hooked system call, once its effect has been reported. It runs inside the hook. */
long mt_make_call(long number, const long args[6], const mt_effect *effect);

/* Whether the hooks are untested: either they are not installed, or another library has patched
 * libc since their last test. No new watch may begin while this is true. Existing watches need not
 * end just for that: if the patch may have made the hooks miss a call, mt_events_lose ends them. */
bool mt_hooks_deaf(void);

/* Reports that the hooks may have missed a call. It does nothing if no watch can depend on the
 * hooks. */
void mt_report_loss(void);

/* A count that rises whenever the process may have new code: before the return of each hooked call
 * that maps code or makes pages executable, and after each self-test. It is never 0. When it rises
 * for a new library, dl_iterate_phdr may not list that library yet. */
uint64_t mt_code_count(void);

/* Runs `work` while no other copy of memtype patches, no library is unloaded, and any other library
 * that calls mprotect or the like on libc's code has to wait. `work` must not call dlopen, dlsym or
 * malloc.
 *
 * `work` may patch only if `may_patch` is true, which means that no fork is under way. A thread
 * that reaches a half-written site spins until the rest is written, so nothing may stop the writer
 * halfway. For that reason signals are blocked, and new forks wait. */
void mt_exclusively(void (*work)(bool may_patch, void *context), void *context);

#endif
