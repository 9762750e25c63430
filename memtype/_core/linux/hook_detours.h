/* A "detour" is the code that runs in place of a function of libc, once another library has written
 * a jump over that function's start. */
#ifndef MT_HOOK_DETOURS_H
#define MT_HOOK_DETOURS_H

#include <stdbool.h>
#include <stdint.h>

/* Whether a detour may make a memory system call that bypasses the hooks. The whole mapping that
 * holds the detour is searched, which can take milliseconds. Call this function under
 * mt_exclusively (hook_patchers.h), so that no library is unloaded meanwhile. */
bool mt_detour_may_bypass_hooks(const uint8_t *detour);

/* Whether a path names UCX's libucm. A wheel may bundle it as libucm-f6ca5dec.so.0. */
bool mt_is_libucm(const char *path);

#endif
