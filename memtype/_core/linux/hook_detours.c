#include "hook_detours.h"

#include "hook_code.h"

#if MT_HOOKS_BUILT
#include <string.h>

#include "hook_sites.h"
#include "hook_state.h"
#include "inline_calls.h"
#include "mappings.h"

#define MOST_JUMPS 4
#define LONGEST_JUMP 24 /* bytes */

bool mt_is_libucm(const char *path) { return strstr(path, "/libucm.") || strstr(path, "/libucm-"); }

/* Whether the hooks know of every system call made in this mapping. They do for libc, ld.so and
 * libucm, which are patched, and for memtype, whose direct calls are made by the hooks
 * themselves. */
static bool is_heard(const mt_mapping *mapping)
{
    mt_range code = {mapping->first, mapping->last + 1};
    return mt_overlap(code, mt_hooks.code[MT_LIBC_CODE]) ||
           mt_overlap(code, mt_hooks.code[MT_LOADER_CODE]) || mt_is_libucm(mapping->name) ||
           mt_holds(code, (const void *)is_heard);
}

bool mt_detour_may_bypass_hooks(const uint8_t *detour)
{
    /* A detour may itself begin with a jump, as a trampoline or an entry of a PLT does. */
    for (int jumps = 0; jumps < MOST_JUMPS; jumps++) {
        mt_mapping mapping;
        if (mt_mapping_at((uintptr_t)detour, &mapping) || !mapping.readable)
            return true;
        if (is_heard(&mapping))
            return false;
        if (mt_has_inline_memory_call((const uint8_t *)mapping.first,
                                      mapping.last + 1 - mapping.first, true))
            return true;
        if (mapping.last - (uintptr_t)detour < LONGEST_JUMP || !(detour = mt_jump_target(detour)))
            return false;
    }
    return true;
}
#endif
