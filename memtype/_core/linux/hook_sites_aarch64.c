/* Sites on aarch64. Each is an `svc #0`, either in syscall() or shortly after `mov x8, #NUMBER`.
 *
 * The `svc` becomes a branch to the stub. The architecture allows exactly this swap under running
 * threads: each thread runs either the old instruction or the new one. The hook takes the number
 * from x8, so the `mov` only says which sites are worth patching. Since the `mov` comes first, no
 * site is a function's first instruction. */
#include "hook_sites.h"

#ifdef __aarch64__
#include <string.h>
#include <sys/mman.h>

#include "hook_store.h"

#define SVC 0xd4000001u
#define LOOK_BACK 12 /* instructions */

/* Older headers lack it. */
#define CALL_CLONE3 435

const uint64_t mt_stub_reach = (1u << 27) - 4;
const uint8_t mt_site_byte = SVC >> 24, mt_site_byte_offset = 3;

bool mt_site_matches(mt_site *site, const mt_library *library)
{
    const uint32_t *at = (const uint32_t *)site->at;
    mt_range code = library->code;
    if ((uintptr_t)site->at % 4 || (uintptr_t)(at + 1) > code.end || *at != SVC)
        return false;
    if (site->number == MT_ANY_CALL)
        return true;
    for (int back = 1; back <= LOOK_BACK && (uintptr_t)(at - back) >= code.start; back++) {
        if (at[-back] == SVC)
            return false;
        if ((at[-back] & 0x7fe0001f) == 0x52800008) { /* mov w8 or x8, #NUMBER */
            site->number = at[-back] >> 5 & 0xffff;
            return mt_is_hooked_call(site->number);
        }
    }
    return false;
}

bool mt_site_plan(mt_site *sites, unsigned count, const mt_library *library)
{
    (void)sites, (void)count, (void)library;
    return true; /* every instruction is four aligned bytes, so all sites are patched alike */
}

static uint32_t branch(const void *from, const void *to)
{
    return 0x14000000 | (((intptr_t)to - (intptr_t)from) / 4 & 0x3ffffff);
}

void mt_site_write_stub(const mt_site *site, mt_entries entries)
{
    /* These calls may return on another stack, so the stub makes them directly, without entering
     * the hook. The stub's comparisons destroy the flags. That is safe, because syscall() sets the
     * flags afterwards. */
    static const uint32_t stack_calls[] = {SYS_clone, CALL_CLONE3, SYS_rt_sigreturn};
    const void *after = site->at + 4, *entry = entries.hooked_call;
    uint32_t *next = (uint32_t *)site->stub;
    if (site->number == MT_ANY_CALL) {
        uint32_t *direct = next + 16;
        for (size_t index = 0; index < 3; index++, next += 2) {
            next[0] = 0x7100011f | stack_calls[index] << 10;   /* cmp w8, #NUMBER */
            next[1] = 0x54000000 | (direct - (next + 1)) << 5; /* b.eq direct */
        }
        direct[0] = SVC;
        direct[1] = branch(direct + 1, after);
    }
    next[0] = 0xa9bf7bf0;          /* stp x16, x30, [sp, #-16]! */
    next[1] = 0x58000010 | 7 << 5; /* ldr x16, next[8] */
    next[2] = 0xd63f0200;          /* blr x16 */
    next[3] = 0xa8c17bf0;          /* ldp x16, x30, [sp], #16 */
    next[4] = branch(next + 4, after);
    memcpy(next + 6, &after, 8);
    memcpy(next + 8, &entry, 8);
    __builtin___clear_cache((char *)site->stub, (char *)site->stub + MT_STUB_SIZE);
}

void mt_site_patch(const mt_site *site)
{
    uint32_t jump = branch(site->at, site->stub);
    mt_store_code(site->at, &jump, sizeof jump, site->protection);
    __builtin___clear_cache((char *)site->at, (char *)site->at + 4);
    mt_sync_cores();
}

bool mt_site_is_original(const mt_site *site) { return *(const uint32_t *)site->at == SVC; }

bool mt_site_is_patched(const mt_site *site)
{
    return *(const uint32_t *)site->at == branch(site->at, site->stub);
}

const uint8_t *mt_any_call_target(const uint8_t *at)
{
    if ((uintptr_t)at % 4)
        return NULL;
    uint32_t instruction = *(const uint32_t *)at;
    return instruction >> 26 == 5 ? at + ((int32_t)(instruction << 6) >> 4) : NULL;
}

bool mt_begins_with_jump(const uint8_t *function)
{
    /* The jump is either a branch, perhaps after a landing pad, or a few instructions that build an
     * address in a register followed by `br`. */
    const uint32_t *at = (const uint32_t *)function;
    for (int index = 0; index < 6; index++)
        if ((index < 2 && at[index] >> 26 == 5) || (at[index] & 0xfffffc1f) == 0xd61f0000)
            return true;
    return false;
}

const uint8_t *mt_jump_target(const uint8_t *function)
{
    uint64_t registers[32] = {0};
    const uint32_t *at = (const uint32_t *)function;
    for (int index = 0; index < 6; index++) {
        uint32_t word = at[index];
        uint64_t *written = &registers[word & 31], constant = word >> 5 & 0xffff;
        unsigned shift = (word >> 21 & 3) * 16;
        if (index < 2 && word >> 26 == 5) /* b */
            return mt_any_call_target((const uint8_t *)&at[index]);
        if ((word & 0xfffffc1f) == 0xd61f0000) /* br */
            return (const uint8_t *)registers[word >> 5 & 31];
        if (word >> 23 == 0x1a5) /* movz */
            *written = constant << shift;
        else if (word >> 23 == 0x1e5) /* movk */
            *written = (*written & ~(0xffffull << shift)) | constant << shift;
        else if (word >> 24 == 0x58) /* ldr, PC-relative */
            memcpy(written, &at[index + ((int32_t)(word << 8) >> 13)], sizeof *written);
        else
            *written = 0;
    }
    return NULL;
}

bool mt_begins_with_loop(const uint8_t *function)
{
    uint32_t first;
    memcpy(&first, function, sizeof first);
    return first == branch(function, function);
}
#endif
