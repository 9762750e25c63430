/* Writes to code while other threads may be running it, or changing its protection. */
#ifndef MT_HOOK_STORE_H
#define MT_HOOK_STORE_H

#include "hook_code.h"

/* Writes up to eight bytes with a single store. The bytes must not cross a 16-byte boundary. The
 * caller must have made the code writable, and blocked signals. `protection` is the code's usual
 * protection. */
void mt_store_code(uint8_t *at, const void *bytes, size_t size, int protection);

/* Like mprotect, but it bypasses the hooks. It returns 0 or minus an errno value. */
static inline long mt_protect(mt_range range, int protection)
{
    return mt_raw_call(SYS_mprotect, range.start, range.end - range.start, protection, 0, 0, 0);
}

/* Commands of membarrier, which older headers lack. */
#define MT_SYNC_CORES (1 << 5)
#define MT_REGISTER_SYNC_CORES (1 << 6)

/* After this returns, no thread runs instructions that were fetched before the call. The call
 * cannot fail once the process has used MT_REGISTER_SYNC_CORES. */
static inline void mt_sync_cores(void)
{
    mt_raw_call(SYS_membarrier, MT_SYNC_CORES, 0, 0, 0, 0, 0);
}

#endif
