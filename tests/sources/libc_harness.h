/* Runs the libc hooks without a cache. The program replaces the event ring, so that it can look at
 * the process in the middle of a hook. It runs the scenario named on its command line, and exits 1
 * at a failed check. linux/hooks.h defines "marked" and "in flight".
 *
 *     program SCENARIO ROUNDS [LIBRARY] */
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"
#include "cache/events.h"
#include "linux/hook_install.h"
#include "linux/hook_marks.h"
#include "linux/hooks.h"

#define LACKING 77
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define NOREPLACE 0x100000
#define MIB (1ul << 20)

/* Defines a function that the command line can name. */
#define SCENARIO(name)                                                                       \
    static void name(void);                                                                  \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name); } \
    static void name(void)

void add_scenario(const char *name, void (*run)(void));

extern size_t page;
extern long rounds;
extern const char *library_path;

extern _Atomic unsigned events, losses;
extern _Atomic bool readers_wait;
extern volatile mt_event last_event;
extern void (*volatile inside_hook)(uint64_t address); /* called as an event is published */

void install(void);
char *map(void *at, size_t nbytes, int flags);
mt_hooks_state watch(mt_mark mark, const void *at, size_t nbytes, bool wait);
char *guard(char *at, size_t nbytes);
char *guarded(size_t pages);
bool marked(const char *at);
void expect_success(pid_t child);
uint64_t random_below(uint64_t limit);

/* A System V segment. It goes when it is last detached, so its first attachment stays. */
int new_segment(size_t nbytes, int flags);

/* For `inside_hook`: `hold` counts the call in `held`, and keeps it there until `let_go` is set. */
extern _Atomic unsigned held;
extern _Atomic bool let_go;
void hold(uint64_t unused);

/* find_frame takes a backtrace, and sets `frame_found` if `wanted_frame` is in it. */
extern void *wanted_frame;
extern volatile bool frame_found;
void find_frame(uint64_t unused);

/* Checks that the statement publishes one event, for exactly these pages. */
#define HEARD(statement, KIND, at, nbytes)                        \
    do {                                                          \
        unsigned before = events;                                 \
        statement;                                                \
        CHECK(events == before + 1 && last_event.kind == KIND);   \
        CHECK(last_event.first == (uintptr_t)(at));               \
        CHECK(last_event.last == (uintptr_t)(at) + (nbytes) - 1); \
        CHECK(marked(at) == (KIND == MT_PROTECTED));              \
    } while (0)

#define SILENT(statement)         \
    do {                          \
        unsigned before = events; \
        statement;                \
        CHECK(events == before);  \
    } while (0)
