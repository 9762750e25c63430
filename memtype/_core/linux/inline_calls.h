/* Searches machine code for system calls that can change pages and that bypass the hooks. */
#ifndef MT_INLINE_CALLS_H
#define MT_INLINE_CALLS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A call is recognised by the bytes round it. So when code is searched in parts, the parts must
 * overlap by this much. */
#define MT_CALL_CONTEXT 1024

/* Whether the code may make a system call that can change pages. A system call whose number is not
 * a constant counts too. If `starts_here` is false, the first MT_CALL_CONTEXT / 2 bytes are
 * skipped, since the search of the previous part covered them. */
bool mt_has_inline_memory_call(const uint8_t *code, size_t size, bool starts_here);

#endif
