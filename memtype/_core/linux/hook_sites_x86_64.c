/* Sites on x86-64. Each is an instruction of five bytes and the `syscall` after it:
 *
 *     b8 nn nn 00 00  0f 05     mov $NUMBER, %eax; syscall
 *     4c 8b 4c 24 08  0f 05     mov 8(%rsp), %r9; syscall       in syscall()
 *
 * Usually the five bytes become a jump to the stub, and the stub runs them. But the start of a
 * function is where tracers and other patchers write. There the five bytes stay, and the `syscall`
 * becomes a short jump to a "relay": a jump to the stub, put in the padding between two functions.
 * ld.so has so little padding that two sites may have to share a relay. A shared relay leads to the
 * stub of the first site, the "host". If eax holds the system-call number of the second site, the
 * "guest", that stub jumps on to the guest's.
 *
 * The stub puts the address after the site in r11, and jumps to an entry (hook_entry.c). It may use
 * r11 and rcx, since `syscall` destroys them anyway. It may also change the flags, since compilers
 * assume that all inline assembly does. */
#include "hook_sites.h"

#ifdef __x86_64__
#include <string.h>
#include <sys/mman.h>

#include "hook_store.h"

#define JUMP_SIZE 5
#define SITE_SIZE 7
#define PAGE_SIZE 4096
/* The bytes that another patcher may overwrite at a function's start: endbr64, and a jump. */
#define PATCHERS_REACH 17

#define MOV_EAX 0xb8
#define BREAKPOINT 0xcc
#define JUMP 0xe9
#define SHORT_JUMP 0xeb
#define RETURN 0xc3
#define SYSCALL "\x0f\x05"

const uint64_t mt_stub_reach = INT32_MAX;
const uint8_t mt_site_byte = 0x05, mt_site_byte_offset = 6;

/* A processor fetches code in aligned blocks of 16 bytes or more. So if a store stays inside one
 * block, the processor sees all of the store or none of it. */
static bool in_one_block(const uint8_t *at, size_t size) { return (uintptr_t)at % 16 + size <= 16; }

static const uint8_t *function_start(const mt_library *library, const uint8_t *at)
{
    return (const uint8_t *)mt_function_code(library, mt_function_at(library, at)).start;
}

bool mt_site_matches(mt_site *site, const mt_library *library)
{
    if ((uintptr_t)site->at + SITE_SIZE > library->code.end)
        return false;
    uint8_t *bytes = memcpy(site->original, site->at, SITE_SIZE);
    if (memcmp(bytes + JUMP_SIZE, SYSCALL, 2))
        return false;
    /* We have no way to patch syscall()'s site in several steps. So it counts as a site only if the
     * jump fits in one block, where a single store can write it. */
    if (site->number == MT_ANY_CALL)
        return !memcmp(bytes, "\x4c\x8b\x4c\x24\x08", JUMP_SIZE) &&
               in_one_block(site->at, JUMP_SIZE);
    if (bytes[0] == BREAKPOINT && function_start(library, site->at) == site->at)
        bytes[0] = MOV_EAX; /* a tracer is attached */
    memcpy(&site->number, bytes + 1, 4);
    return bytes[0] == MOV_EAX && mt_is_hooked_call(site->number);
}

/* Whether what looks like `mov $NUMBER, %eax` at `at` could really be the last five bytes of a
 * longer instruction, which a patch would destroy. Only decoding the whole function could tell for
 * sure. The cases below are the longer instructions that a compiler might put before a
 * `syscall`. */
static bool is_doubtful(const uint8_t *at, mt_range code)
{
    if ((uintptr_t)at < code.start + 3)
        return false;
    return at[-1] == 0x41 ||                              /* mov $NUMBER, %r8d */
           (at[-2] == 0xc7 && (at[-1] & 0xf8) == 0x40) || /* movl $NUMBER, -0x48(%register) */
           (at[-3] == 0xc7 && at[-2] == 0x44);            /* movl $NUMBER, -0x48(%rsp) */
}

/* Returns the padding after a function, if a relay fits in the padding and no code ever runs into
 * it. Otherwise returns NULL. */
static uint8_t *padding_after(const mt_library *library, int number)
{
    static const uint8_t in_nops[] = {0x00, 0x0f, 0x1f, 0x2e, 0x40, 0x44,
                                      0x66, 0x80, 0x84, 0x90, 0xcc};
    uint8_t *end = (uint8_t *)mt_function_code(library, number).end;
    uint8_t *next = (uint8_t *)mt_function_code(library, number + 1).start;
    if (!mt_holds(library->code, end) || !mt_holds(library->code, next) || next - end < JUMP_SIZE)
        return NULL;
    if (end[-1] != RETURN && end[-2] != SHORT_JUMP && end[-JUMP_SIZE] != JUMP)
        return NULL; /* some functions in assembly run on into the next one */
    for (const uint8_t *at = end; at < next; at++)
        if (!memchr(in_nops, *at, sizeof in_nops))
            return NULL;
    return end;
}

static bool can_reach(const mt_site *site, const uint8_t *relay)
{
    const uint8_t *jump = site->at + JUMP_SIZE;
    intptr_t distance = (intptr_t)relay - (intptr_t)(jump + 2);
    /* The relay and its site must share a page. If a patched page is discarded, as by madvise, it
     * gets its original bytes back, and a site must never be left jumping to a relay that has
     * gone. */
    uintptr_t page = (uintptr_t)jump / PAGE_SIZE;
    return distance >= INT8_MIN && distance <= INT8_MAX && in_one_block(jump, 2) &&
           (uintptr_t)relay / PAGE_SIZE == page &&
           (uintptr_t)(relay + JUMP_SIZE - 1) / PAGE_SIZE == page;
}

/* Puts a site's relay in the padding after a function, if it can. `others` are the earlier
 * sites. */
static bool take_padding(mt_site *site, mt_site *others, const mt_library *library, int function)
{
    uint8_t *relay = padding_after(library, function);
    if (!relay || !can_reach(site, relay))
        return false;
    for (const mt_site *other = others; other < site; other++)
        if (other->relay == relay)
            return false;
    site->relay = relay;
    return true;
}

static bool share_relay(mt_site *site, mt_site *others)
{
    for (mt_site *host = others; host < site; host++) {
        bool vacant = host->relay && !host->host && !host->guest && !host->stub;
        if (vacant && host->number != site->number && can_reach(site, host->relay)) {
            site->relay = host->relay;
            site->host = host;
            host->guest = site;
            return true;
        }
    }
    return false;
}

bool mt_site_plan(mt_site *sites, unsigned count, const mt_library *library)
{
    mt_site *site = &sites[count - 1];
    if (site->number == MT_ANY_CALL)
        return true;
    int function = mt_function_at(library, site->at);
    const uint8_t *start = function_start(library, site->at);
    if (site->at == start) {
        static const int neighbours[] = {0, -1, 1, -2, 2, -3, 3};
        for (size_t index = 0; index < sizeof neighbours / sizeof *neighbours; index++)
            if (take_padding(site, sites, library, function + neighbours[index]))
                return true;
        return share_relay(site, sites);
    }
    if (is_doubtful(site->at, library->code))
        return false;
    /* If the site is close to its function's start, another patcher may overwrite part of our jump
     * and later restore the original bytes. That would leave half a jump, so a relay is safer. But
     * this site can do without one, so it takes only its own function's padding, and no
     * neighbour's. */
    if (start && site->at - start < PATCHERS_REACH)
        take_padding(site, sites, library, function);
    return true;
}

static uint8_t *append(uint8_t *to, const void *bytes, size_t size)
{
    return (uint8_t *)memcpy(to, bytes, size) + size;
}

void mt_site_write_stub(const mt_site *site, mt_entries entries)
{
    const void *after = site->at + SITE_SIZE;
    const void *entry = site->number == MT_ANY_CALL ? entries.any_call : entries.hooked_call;
    uint8_t *next = append(site->stub, site->original, site->relay ? 0 : JUMP_SIZE);
    if (site->guest) {
        next = append(append(next, "\x3d", 1), &site->guest->number, 4); /* cmp $NUMBER, %eax */
        int32_t distance = site->guest->stub - (next + 6);
        next = append(append(next, "\x0f\x84", 2), &distance, 4); /* je */
    }
    next = append(append(next, "\x49\xbb", 2), &after, 8); /* movabs $after, %r11 */
    next = append(append(next, "\x48\xb9", 2), &entry, 8); /* movabs $entry, %rcx */
    append(next, "\xff\xe1", 2);                           /* jmp *%rcx */
}

/* Writes bytes that lie in one block with a single store, and has every core see them. */
static void store(const mt_site *site, uint8_t *at, const uint8_t *bytes, size_t size)
{
    mt_store_code(at, bytes, size, site->protection);
    mt_sync_cores();
}

static void replace_syscall(const mt_site *site, const uint8_t *target)
{
    const uint8_t jump[] = {SHORT_JUMP, (uint8_t)(target - (site->at + SITE_SIZE))};
    store(site, site->at + JUMP_SIZE, jump, sizeof jump);
}

/* Fills in the bytes of the jump to the stub, and returns the address to write them at. */
static uint8_t *jump_to_stub(const mt_site *site, uint8_t jump[JUMP_SIZE])
{
    uint8_t *from = site->relay ? site->relay : site->at;
    int32_t distance = (site->host ? site->host : site)->stub - (from + JUMP_SIZE);
    jump[0] = JUMP;
    memcpy(jump + 1, &distance, sizeof distance);
    return from;
}

void mt_site_patch(const mt_site *site)
{
    uint8_t jump[JUMP_SIZE], *from = jump_to_stub(site, jump);
    if (in_one_block(from, JUMP_SIZE)) {
        store(site, from, jump, JUMP_SIZE);
    } else {
        /* The jump crosses a block, so it is written byte by byte. That is safe for a relay, which
         * is either unused or already has these bytes.
         *
         * With no relay, the jump replaces the site's `mov`, which threads may be running. So first
         * turn the `syscall` into a jump back to the `mov`. Threads then loop harmlessly until the
         * last store turns the `mov` into our jump.
         *
         * The `syscall` is never put back. A thread may be paused just before it, with a number in
         * eax that came from the half-written `mov`. */
        if (!site->relay)
            replace_syscall(site, site->at);
        for (size_t index = JUMP_SIZE; index-- > 0;)
            store(site, from + index, jump + index, 1);
    }
    if (site->relay)
        replace_syscall(site, site->relay);
}

bool mt_site_is_original(const mt_site *site)
{
    bool traced = site->relay && site->at[0] == BREAKPOINT;
    return (traced || site->at[0] == site->original[0]) &&
           !memcmp(site->at + 1, site->original + 1, SITE_SIZE - 1);
}

bool mt_site_is_patched(const mt_site *site)
{
    uint8_t jump[JUMP_SIZE], *from = jump_to_stub(site, jump);
    const uint8_t *after = site->at + SITE_SIZE;
    return !memcmp(from, jump, JUMP_SIZE) &&
           (!site->relay || (after[-2] == SHORT_JUMP && after + (int8_t)after[-1] == site->relay));
}

const uint8_t *mt_any_call_target(const uint8_t *at)
{
    return at[0] == JUMP && !memcmp(at + JUMP_SIZE, SYSCALL, 2) ? mt_jump_target(at) : NULL;
}

/* Returns the target of the 32-bit displacement at `at`. A displacement is relative to its own
 * end. */
static const uint8_t *follow_distance(const uint8_t *at)
{
    int32_t distance;
    memcpy(&distance, at, sizeof distance);
    return at + sizeof distance + distance;
}

const uint8_t *mt_jump_target(const uint8_t *function)
{
    const uint8_t *at = function + (memcmp(function, "\xf3\x0f\x1e\xfa", 4) ? 0 : 4); /* endbr64 */
    const uint8_t *target = NULL;
    bool through_rax = !memcmp(at, "\x48\xb8", 2) && !memcmp(at + 10, "\xff\xe0", 2);
    bool through_r11 = !memcmp(at, "\x49\xbb", 2) && !memcmp(at + 10, "\x41\xff\xe3", 3);
    if (at[0] == JUMP)
        target = follow_distance(at + 1);
    else if (!memcmp(at, "\xff\x25", 2)) /* jmp, to an address in memory */
        memcpy(&target, follow_distance(at + 2), sizeof target);
    else if (through_rax || through_r11)
        memcpy(&target, at + 2, sizeof target);
    return target;
}

bool mt_begins_with_jump(const uint8_t *function)
{
    const uint8_t *at = function + (memcmp(function, "\xf3\x0f\x1e\xfa", 4) ? 0 : 4); /* endbr64 */
    return at[0] == JUMP ||              /* jmp, relative */
           !memcmp(at, "\xff\x25", 2) || /* jmp, to an address in memory */
           (!memcmp(at, "\x48\xb8", 2) && !memcmp(at + 10, "\xff\xe0", 2)) ||   /* through rax */
           (!memcmp(at, "\x49\xbb", 2) && !memcmp(at + 10, "\x41\xff\xe3", 3)); /* through r11 */
}

bool mt_begins_with_loop(const uint8_t *function)
{
    return function[0] == SHORT_JUMP && function[1] == (uint8_t)-2;
}
#endif
