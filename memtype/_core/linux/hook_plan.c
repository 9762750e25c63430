#include "hook_plan.h"

#if MT_HOOKS_BUILT
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "hook_detours.h"
#include "hook_sites.h"
#include "hook_state.h"
#include "hook_store.h"
#include "hook_threads.h"
#include "mappings.h"

/* Each page of stubs begins with this text, so that another copy of memtype can recognise the
 * page. */
static const char SIGNATURE[] = "memtype's stubs";

#define MAX_SITES (4096 / MT_STUB_SIZE - 1) /* for one library, whose stubs share a page */
#define LOADER_SITES 3                      /* ld.so has at least mmap, munmap and mprotect */
#define SEARCH_STEP (1u << 20)
#define LONGEST_COPY_MS 10    /* the time that another patcher is given to write its jump */
#define LONGEST_PAUSE_MS 2000 /* the longest wait for UCX's pause in mid-patch */

#define REFUSE(...) (snprintf(reason, MT_REASON_SIZE, __VA_ARGS__), false)

/* A library, and every site that has been found in it. */
typedef struct {
    mt_library library;
    mt_site sites[MAX_SITES];
    unsigned count;
} plan;

static mt_entries stub_entries;
static plan plans[MT_WATCHED_CODE];
#define LIBC (&plans[MT_LIBC_CODE])
#define LOADER (&plans[MT_LOADER_CODE])

/* Each of these functions must contain a site, unless libc lacks the function or another library
 * has patched its start. */
static const char *const names[] = {
    "syscall", "mmap",          "munmap",          "mremap",
    "madvise", "posix_madvise", "process_madvise", "remap_file_pages",
    "brk",     "mprotect",      "pkey_mprotect",   "shmat",
    "shmdt"};
enum { SYSCALL_FUNCTION, FUNCTIONS = sizeof names / sizeof *names };
static mt_range functions[FUNCTIONS];

/* Each function's detour (hook_detours.h) when it was last searched or self-tested, or NULL. */
static const uint8_t *known_detours[FUNCTIONS];

/* Preparing */

/* A function's code, or an empty range if libc lacks it. */
static mt_range find_function(void *libc, const char *name)
{
    void *start = dlsym(libc, name);
    Dl_info info;
    ElfW(Sym) *symbol = NULL;
    if (!start || !dladdr1(start, &info, (void **)&symbol, RTLD_DL_SYMENT) || !symbol)
        return (mt_range){(uintptr_t)start, (uintptr_t)start};
    return (mt_range){(uintptr_t)start, (uintptr_t)start + symbol->st_size};
}

/* `symbols` holds one address for each of `plans`, inside the code of that plan's library. */
static int find_libraries(struct dl_phdr_info *info, size_t size, void *symbols)
{
    (void)size;
    mt_library library;
    for (int index = 0; index < MT_WATCHED_CODE; index++)
        if (mt_library_read(info, &library) && mt_holds(library.code, ((void **)symbols)[index])) {
            plans[index].library = library;
            mt_hooks.code[index] = library.code;
        }
    return 0;
}

bool mt_plan_prepare(mt_entries entries, char *reason)
{
    if (LIBC->library.code.end && LOADER->library.code.end)
        return true;
    stub_entries = entries;
    void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (!libc)
        return REFUSE("libc.so.6 is not loaded");
    for (int index = 0; index < FUNCTIONS; index++)
        functions[index] = find_function(libc, names[index]);
    void *symbols[] = {[MT_LIBC_CODE] = dlsym(libc, "syscall"),
                       [MT_LOADER_CODE] = dlsym(libc, "__tls_get_addr")};
    dl_iterate_phdr(find_libraries, symbols);
    return (LIBC->library.code.end && LOADER->library.code.end) ||
           REFUSE("the code of libc or ld.so is not laid out as expected");
}

/* Finding sites */

static bool has_site_in(plan *self, mt_range range)
{
    for (mt_site *site = self->sites; site < self->sites + self->count; site++)
        if (mt_holds(range, site->at))
            return true;
    return false;
}

/* Adds the sites that the plan lacks. */
static bool find_sites(plan *self, char *reason)
{
    mt_range code = self->library.code;
    for (uint8_t *at = (uint8_t *)code.start; mt_holds(code, at); at++) {
        if (!(at = memchr(at, mt_site_byte, code.end - (uintptr_t)at)))
            break;
        mt_site site = {.at = at - mt_site_byte_offset,
                        .number = mt_holds(functions[SYSCALL_FUNCTION], at) ? MT_ANY_CALL : 0,
                        .protection = self->library.protection};
        if (!mt_holds(code, site.at) || !mt_site_matches(&site, &self->library) ||
            has_site_in(self, (mt_range){(uintptr_t)site.at, (uintptr_t)site.at + 1}))
            continue;
        if (self == LOADER && site.number == SYS_brk)
            /* Skip ld.so's brk. It runs only before the program starts, and on x86-64 there is no
             * room near it for the extra jump that patching it needs. */
            continue;
        if (self->count < MAX_SITES)
            self->sites[self->count] = site;
        if (self->count == MAX_SITES || !mt_site_plan(self->sites, self->count + 1, &self->library))
            return REFUSE("the code of libc, ld.so or libucm is not laid out as expected");
        self->count++;
    }
    return true;
}

static bool is_taken_over(mt_range function)
{
    const uint8_t *start = (const uint8_t *)function.start;
    return start && (mt_begins_with_jump(start) || mt_begins_with_loop(start));
}

/* Returns the name of a function whose system call would bypass every site, or NULL. */
static const char *function_without_site(void)
{
    for (int index = 0; index < FUNCTIONS; index++)
        if (functions[index].start && !has_site_in(LIBC, functions[index]) &&
            !is_taken_over(functions[index]))
            return names[index];
    return NULL;
}

static const uint8_t *detour_of(mt_range function)
{
    return function.start ? mt_jump_target((const uint8_t *)function.start) : NULL;
}

static bool another_copy_has_patched(void)
{
    mt_range function = functions[SYSCALL_FUNCTION];
    if (atomic_load(&mt_hooks.sites))
        return false; /* the patches are this copy's own */
    for (const uint8_t *at = (uint8_t *)function.start; mt_holds(function, at); at++) {
        uintptr_t page = (uintptr_t)mt_any_call_target(at) & -getpagesize();
        if (page && !memcmp((const void *)page, SIGNATURE, sizeof SIGNATURE))
            return true;
    }
    return false;
}

static bool find_every_site(char *reason)
{
    if (another_copy_has_patched())
        return REFUSE("another copy of memtype in this process has hooked it already");
    for (plan *each = plans; each < plans + MT_WATCHED_CODE; each++)
        if (!find_sites(each, reason))
            return false;
    if (LOADER->count < LOADER_SITES)
        return REFUSE("ld.so enters the kernel in a way that memtype does not know");
    const char *name = function_without_site();
    return !name ||
           REFUSE("libc's %s() enters the kernel in a way that memtype does not know", name);
}

/* Stubs */

static bool in_reach(mt_range code, uint64_t stubs)
{
    uint64_t low = stubs < code.start ? stubs : code.start;
    uint64_t high = stubs < code.start ? code.end : stubs + getpagesize();
    return high - low < mt_stub_reach;
}

/* The kernel takes `wish` only as a hint: if that address is in use, it chooses another. */
static uint8_t *map_in_reach(mt_range code, uint64_t wish)
{
    long page = mt_raw_call(SYS_mmap, wish, getpagesize(), PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mt_call_failed(page))
        return NULL;
    if (in_reach(code, page))
        return (uint8_t *)page;
    mt_raw_call(SYS_munmap, page, getpagesize(), 0, 0, 0, 0);
    return NULL;
}

static uint8_t *map_page_near(mt_range code)
{
    uint8_t *page = map_in_reach(code, 0);
    for (uint64_t away = SEARCH_STEP; !page && away < mt_stub_reach; away += SEARCH_STEP)
        if (!(page = map_in_reach(code, code.start - away)))
            page = map_in_reach(code, code.end + away);
    return page;
}

/* Writes stubs, on a new page, for the sites that have none yet. Those sites are at the end of the
 * plan, and are removed from it if the page cannot be made executable. */
static bool write_stubs(plan *self, char *reason)
{
    unsigned first = self->count;
    while (first && !self->sites[first - 1].stub)
        first--;
    if (first == self->count)
        return true;
    uint8_t *page = map_page_near(self->library.code);
    if (!page)
        return REFUSE("there is no free page near libc");
    memcpy(page, SIGNATURE, sizeof SIGNATURE);
    for (unsigned index = first; index < self->count; index++)
        self->sites[index].stub = page + (1 + index) * MT_STUB_SIZE;
    for (unsigned index = first; index < self->count; index++)
        mt_site_write_stub(&self->sites[index], stub_entries);
    mt_range stubs = {(uintptr_t)page, (uintptr_t)page + getpagesize()};
    long failure = mt_protect(stubs, PROT_READ | PROT_EXEC);
    if (failure) {
        mt_raw_call(SYS_munmap, (long)page, getpagesize(), 0, 0, 0, 0);
        self->count = first;
        return REFUSE("the process may not make new code (%s)", strerror(-failure));
    }
    mt_sync_cores(); /* every core sees the stubs, and mt_hooks.code, before any jump */
    return true;
}

/* Patching */

static bool leads_to_mprotect(const mt_site *site)
{
    return site->number == SYS_mprotect || site->number == SYS_pkey_mprotect ||
           site->number == MT_ANY_CALL;
}

static bool patch_if_unchanged(const mt_site *site)
{
    if (!mt_site_is_original(site))
        return false;
    mt_site_patch(site);
    atomic_fetch_add(&mt_hooks.sites, 1);
    return true;
}

/* In the middle of each patch, UCX 1.22 pauses for 50 ms. During the pause, the function being
 * patched begins with a jump to itself. UCX's last write removes that jump. */
static bool ucx_is_pausing(void)
{
    for (int number = 0; number < LIBC->library.functions; number++) {
        const uint8_t *start = (const uint8_t *)mt_function_code(&LIBC->library, number).start;
        if (mt_holds(LIBC->library.code, start) && mt_begins_with_loop(start))
            return true;
    }
    return false;
}

/* Another patcher makes a page writable with mprotect, copies its jump in, and makes the page
 * read-only again. Once mprotect is hooked, both of those calls wait for us, so we patch the
 * mprotect sites first. A patcher that made its first mprotect just before our patch may still be
 * writing. We wait for that patcher to finish, so that we neither overwrite its bytes nor make its
 * page read-only too soon. */
static void shut_out_other_patchers(void)
{
    bool patched = false;
    for (mt_site *site = LIBC->sites; site < LIBC->sites + LIBC->count; site++)
        if (leads_to_mprotect(site))
            patched |= patch_if_unchanged(site);
    if (!patched)
        return;
    mt_await_other_threads(LONGEST_COPY_MS);
    for (int waited = 0; waited < LONGEST_PAUSE_MS && ucx_is_pausing(); waited++)
        usleep(1000);
}

static bool has_work(plan *self)
{
    for (mt_site *site = self->sites; site < self->sites + self->count; site++)
        if (mt_site_is_original(site))
            return true;
    return false;
}

/* The protection to restore after patching. It leaves out aarch64's branch target identification if
 * another library has patched libc. That library's jump has replaced a function's landing pad, and
 * works only because the library turned the feature off. Turning it on again would crash the
 * function's next caller. */
static int protection_of(const plan *self)
{
    for (int index = 0; self == LIBC && index < FUNCTIONS; index++)
        if (is_taken_over(functions[index]))
            return PROT_READ | PROT_EXEC;
    return self->library.protection;
}

/* The library's code is made writable as a whole, because changing single pages would split the
 * mapping permanently. */
static bool patch(plan *self, char *reason)
{
    if (!has_work(self))
        return true;
    long failure = mt_protect(self->library.code, protection_of(self) | PROT_WRITE);
    if (!failure) {
        if (self == LIBC)
            shut_out_other_patchers();
        for (mt_site *site = self->sites; site < self->sites + self->count; site++)
            patch_if_unchanged(site);
    }
    mt_protect(self->library.code, protection_of(self));
    return !failure || REFUSE("the process may not change libc's code (%s)", strerror(-failure));
}

/* Patches a library if it is UCX's libucm. Its sites are not remembered, since it may be unloaded.
 * Searching it again is harmless, because a patched site no longer looks like a site. */
static int patch_if_ucx(struct dl_phdr_info *info, size_t size, void *reason)
{
    (void)size;
    if (!mt_is_libucm(info->dlpi_name))
        return 0;
    plan ucx = {.count = 0};
    return mt_library_read(info, &ucx.library) &&
           !(find_sites(&ucx, reason) && write_stubs(&ucx, reason) && patch(&ucx, reason));
}

bool mt_plan_apply_to_ucx(char *reason) { return !dl_iterate_phdr(patch_if_ucx, reason); }

/* Whether libc's code is read-only. If another library has made it writable, that library may be
 * about to write, and would crash when we made the code read-only again. */
static bool code_is_closed(mt_install_result *failure, char *reason)
{
    int writable = mt_plan_code_is_writable();
    if (writable < 0)
        return REFUSE("/proc/self/maps cannot be read (%s)", strerror(-writable));
    if (writable)
        *failure = MT_INSTALL_WRITABLE;
    return !writable || REFUSE("another library keeps its code writable");
}

mt_install_result mt_plan_apply(char *reason)
{
    mt_install_result failure = MT_INSTALL_REFUSED;
    /* The search takes a millisecond, so check again just before patching that the code is still
     * read-only. */
    bool ready = code_is_closed(&failure, reason) && find_every_site(reason) &&
                 write_stubs(LIBC, reason) && write_stubs(LOADER, reason) &&
                 code_is_closed(&failure, reason);
    bool done = ready && patch(LIBC, reason) && patch(LOADER, reason) &&
                mt_plan_apply_to_ucx(reason) &&
                (mt_plan_stands() ||
                 REFUSE("another library has changed libc in a way that memtype does not know"));
    for (int index = 0; done && index < FUNCTIONS; index++)
        known_detours[index] = detour_of(functions[index]); /* the self-test comes next */
    return done ? MT_INSTALL_DONE : failure;
}

/* Checking */

static bool is_in_a_function_taken_over(const mt_site *site)
{
    for (int index = 0; index < FUNCTIONS; index++)
        if (mt_holds(functions[index], site->at))
            return is_taken_over(functions[index]);
    return false;
}

bool mt_plan_stands(void)
{
    for (plan *each = plans; each < plans + MT_WATCHED_CODE; each++)
        for (mt_site *site = each->sites; site < each->sites + each->count; site++)
            if (!mt_site_is_patched(site) && !is_in_a_function_taken_over(site))
                return false;
    return !function_without_site();
}

static bool is_stub(const uint8_t *code)
{
    for (mt_site *site = LIBC->sites; site < LIBC->sites + LIBC->count; site++)
        if (site->stub == code)
            return true;
    return false;
}

bool mt_plan_new_detours_are_heard(void)
{
    for (int index = 0; index < FUNCTIONS; index++) {
        const uint8_t *start = (const uint8_t *)functions[index].start;
        const uint8_t *detour = detour_of(functions[index]);
        if (!detour && start && mt_begins_with_jump(start))
            return false;
        if (detour && detour != known_detours[index] && !is_stub(detour) &&
            mt_detour_may_bypass_hooks(detour))
            return false;
        known_detours[index] = detour;
    }
    return true;
}

static bool note_writable(const mt_mapping *mapping, void *found)
{
    return !(*(bool *)found = mapping->writable);
}

int mt_plan_code_is_writable(void)
{
    for (plan *each = plans; each < plans + MT_WATCHED_CODE; each++) {
        mt_range code = each->library.code;
        bool writable = false;
        int error = mt_mappings_walk(code.start, code.end - 1, note_writable, &writable);
        if (error || writable)
            return error ? -error : 1;
    }
    return 0;
}
#endif
