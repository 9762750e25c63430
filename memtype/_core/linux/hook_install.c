/* Installs the hooks: patches the sites (hook_plan.h), and tests them (hook_self_test.h). */
#include "hook_install.h"

#include <stdio.h>

#include "hook_state.h"

unsigned mt_hooks_sites(void) { return atomic_load(&mt_hooks.sites); }

#if MT_HOOKS_BUILT
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <pthread.h>
#include <string.h>

#include "hook_entry.h"
#include "hook_patchers.h"
#include "hook_plan.h"
#include "hook_segments.h"
#include "hook_self_test.h"
#include "hook_store.h"
#include "hook_threads.h"

#define OLDEST_GLIBC_MINOR 28

#define FAIL(result, ...) (snprintf(reason, MT_REASON_SIZE, __VA_ARGS__), result)

static pthread_mutex_t installing = PTHREAD_MUTEX_INITIALIZER;

static int is_valgrinds(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)size, (void)unused;
    return strstr(info->dlpi_name, "/vgpreload_") != NULL;
}

const char *mt_hooks_objection(void)
{
    static const char *const sanitizers[] = {"__asan_init", "__hwasan_init", "__lsan_init",
                                             "__msan_init", "__tsan_init"};
    int major = 0, minor = 0;
    sscanf(gnu_get_libc_version(), "%d.%d", &major, &minor);
    if (major != 2 || minor < OLDEST_GLIBC_MINOR)
        return "the hooks need glibc 2.28 or later";
    for (size_t index = 0; index < sizeof sanitizers / sizeof *sanitizers; index++)
        if (dlsym(RTLD_DEFAULT, sanitizers[index]))
            return "a sanitizer is loaded, and it unmaps memory without libc";
    dlerror(); /* clears our failed look-ups, or the program's next dlerror would see them */
    if (dl_iterate_phdr(is_valgrinds, NULL))
        return "the process runs under valgrind, which does not notice patched code";
    return NULL;
}

typedef struct {
    char *reason;
    mt_install_result result;
    /* mt_hooks.disturbances (hook_state.h), read just after the sites were patched */
    uint64_t disturbances;
} attempt;

static void patch_and_begin_test(bool may_patch, void *argument)
{
    attempt *self = argument;
    self->result = may_patch ? mt_plan_apply(self->reason) : MT_INSTALL_LATER;
    self->disturbances = atomic_load(&mt_hooks.disturbances);
    atomic_store(&mt_hooks.testing, self->result == MT_INSTALL_DONE);
}

static mt_install_result install(char *reason)
{
    const char *objection = mt_hooks_objection();
    if (objection)
        return FAIL(MT_INSTALL_REFUSED, "%s", objection);
    if (!mt_plan_prepare(MT_ENTRIES, reason))
        return MT_INSTALL_REFUSED;
    /* Registering for membarrier can take 10 ms, so do it before mt_exclusively, which blocks other
     * threads. */
    long failure = mt_raw_call(SYS_membarrier, MT_REGISTER_SYNC_CORES, 0, 0, 0, 0, 0);
    if (failure)
        return FAIL(MT_INSTALL_REFUSED,
                    "patching running code needs membarrier, of Linux 4.16 or later (%s)",
                    strerror(-failure));

    unsigned sites = mt_hooks_sites();
    attempt self = {.reason = reason};
    mt_exclusively(patch_and_begin_test, &self);
    if (self.result != MT_INSTALL_DONE)
        return self.result;
    const char *route = mt_unheard_route();
    atomic_store(&mt_hooks.testing, false);
    if (mt_hooks_sites() != sites) {
        mt_await_other_threads(2); /* let calls that began before the patch finish */
        mt_segments_note_existing();
    }

    /* Another library changed libc's code during the test, so the result is out of date. */
    if (atomic_load(&mt_hooks.disturbances) != self.disturbances)
        return MT_INSTALL_LATER;
    if (route)
        return FAIL(MT_INSTALL_REFUSED,
                    "the self-test did not hear this process's %s(), or had no memory to try it",
                    route);
    atomic_fetch_add(&mt_hooks.code_count, 1);
    atomic_store(&mt_hooks.relied_on, true);
    atomic_store(&mt_hooks.tested, self.disturbances);
    return MT_INSTALL_DONE;
}

mt_install_result mt_hooks_install(char reason[MT_REASON_SIZE])
{
    if (atomic_load(&mt_hooks.tested) == atomic_load(&mt_hooks.disturbances))
        return MT_INSTALL_DONE;
    /* Waiting could deadlock: the installing thread may need the loader's lock, and this thread may
     * hold that lock. */
    if (pthread_mutex_trylock(&installing))
        return MT_INSTALL_LATER;
    mt_install_result result = install(reason);
    if (result == MT_INSTALL_REFUSED)
        mt_report_loss(); /* caches may still rely on hooks that worked earlier */
    dlerror();            /* as in mt_hooks_objection */
    pthread_mutex_unlock(&installing);
    return result;
}

static void in_child(void) { pthread_mutex_init(&installing, NULL); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

#else

const char *mt_hooks_objection(void) { return "the hooks need glibc, on x86-64 or aarch64"; }

mt_install_result mt_hooks_install(char reason[MT_REASON_SIZE])
{
    snprintf(reason, MT_REASON_SIZE, "%s", mt_hooks_objection());
    return MT_INSTALL_REFUSED;
}

#endif
