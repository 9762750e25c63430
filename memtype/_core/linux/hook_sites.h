/* What differs between architectures: finding system-call sites, and redirecting them.
 *
 * A "site" is a place in a library's code where it makes a hooked call. It is overwritten with a
 * jump to its own "stub", a few instructions on a page nearby, which enter mt_hook.
 *
 * A function's first instruction is never changed. A tracer puts its breakpoint there, and when the
 * tracer detaches, the kernel restores that byte from the library's file. */
#ifndef MT_HOOK_SITES_H
#define MT_HOOK_SITES_H

#include "hook_library.h"

#define MT_STUB_SIZE 80
#define MT_ANY_CALL (-1)

typedef struct mt_site {
    uint8_t *at;
    int number;     /* the system call's; MT_ANY_CALL in syscall(), which can make any call */
    int protection; /* the protection of the code that contains the site */
    uint8_t *stub;
    /* The rest is for x86-64: see hook_sites_x86_64.c. */
    uint8_t original[8];
    uint8_t *relay;
    const struct mt_site *host, *guest;
} mt_site;

/* How far a stub may lie from its site, in bytes. */
extern const uint64_t mt_stub_reach;

/* Every site has this byte at this offset, so the search for sites can use memchr. */
extern const uint8_t mt_site_byte, mt_site_byte_offset;

/* Whether a site that is not yet patched begins at site->at. If so, `number` and `original` are
 * filled in. For an address inside syscall(), the caller must set `number` to MT_ANY_CALL
 * beforehand. */
bool mt_site_matches(mt_site *site, const mt_library *library);

/* Decides how to patch the last site in `sites`. Returns false if no way is safe. */
bool mt_site_plan(mt_site *sites, unsigned count, const mt_library *library);

/* Writes a site's stub. It copies from `original`, because another library may have changed the
 * site by now. Every site of the library must have been given its `stub`. */
void mt_site_write_stub(const mt_site *site, mt_entries entries);

/* Redirects a site to its stub. It is safe even while other threads run through the site. The
 * caller must have blocked signals. */
void mt_site_patch(const mt_site *site);

/* Both are false for a site that another library has written over. */
bool mt_site_is_original(const mt_site *site);
bool mt_site_is_patched(const mt_site *site);

/* If `at` is the patched site of syscall(), returns where it jumps to. Otherwise NULL. */
const uint8_t *mt_any_call_target(const uint8_t *at);

/* Whether a function begins with a jump elsewhere, as it does once another library has hooked it.
 */
bool mt_begins_with_jump(const uint8_t *function);

/* Returns the target of the jump at a function's start. Returns NULL if there is no jump, or if the
 * target cannot be worked out. */
const uint8_t *mt_jump_target(const uint8_t *function);

/* Whether a function begins with a jump to itself. UCX uses such a jump to stall the function's
 * callers until the rest of UCX's patch is written. */
bool mt_begins_with_loop(const uint8_t *function);

#endif
