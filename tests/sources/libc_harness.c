#include "libc_harness.h"

size_t page;
long rounds;
const char *library_path;

_Atomic unsigned events, losses;
_Atomic bool readers_wait;
volatile mt_event last_event;
void (*volatile inside_hook)(uint64_t address);

MT_IN_HOOK void mt_publish(unsigned channel, unsigned kind, uint64_t address, uint64_t nbytes)
{
#ifdef __aarch64__
    __asm__ volatile("movi d2, #0; movi d17, #0" ::: "v2", "v17"); /* as compiled code may */
#endif
    if (inside_hook)
        inside_hook(address);
    last_event.first = address;
    last_event.last = address + nbytes - 1;
    last_event.channel = channel;
    last_event.kind = kind;
    events++;
}

mt_events_state mt_events;
MT_IN_HOOK void mt_events_lose(void) { losses++; }

void mt_events_hold(void) { readers_wait = true; }
void mt_events_resume(void) { readers_wait = false; }

void install(void)
{
    char reason[MT_REASON_SIZE] = "later";
    if (mt_hooks_install(reason) != MT_INSTALL_DONE) {
        fprintf(stderr, "not installed: %s\n", reason);
        _exit(1);
    }
}

char *map(void *at, size_t nbytes, int flags)
{
    return mmap(at, nbytes, READ_WRITE, PRIVATE | flags, -1, 0);
}

mt_hooks_state watch(mt_mark mark, const void *at, size_t nbytes, bool wait)
{
    return mt_hooks_watch(mark, (uintptr_t)at, (uintptr_t)at + nbytes - 1, wait);
}

char *guard(char *at, size_t nbytes)
{
    CHECK(at != MAP_FAILED && watch(MT_MARK_GUARD, at, nbytes, false) == MT_HOOKS_WATCHING);
    return at;
}

char *guarded(size_t pages) { return guard(map(NULL, pages * page, 0), pages * page); }

bool marked(const char *at)
{
    return mt_marks_test(1u << MT_MARK_ANSWER | 1u << MT_MARK_GUARD,
                         (mt_range){(uintptr_t)at, (uintptr_t)at + 1});
}

int new_segment(size_t nbytes, int flags)
{
    int segment = shmget(IPC_PRIVATE, nbytes, 0600 | flags);
    if (segment < 0)
        _exit(LACKING);
    bool attached = shmat(segment, NULL, 0) != MAP_FAILED;
    CHECK(!shmctl(segment, IPC_RMID, NULL) && (attached || flags & SHM_HUGETLB));
    if (!attached)
        _exit(LACKING); /* some kernels need a free huge page, despite SHM_NORESERVE */
    return segment;
}

void expect_success(pid_t child)
{
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

void *wanted_frame;
volatile bool frame_found;

void find_frame(uint64_t unused)
{
    (void)unused;
    void *frames[32];
    frame_found = false;
    for (int count = backtrace(frames, 32); count--;)
        frame_found |= frames[count] == wanted_frame;
}

_Atomic unsigned held;
_Atomic bool let_go;

void hold(uint64_t unused)
{
    (void)unused;
    held++;
    while (!let_go)
        usleep(100 * held);
}

uint64_t random_below(uint64_t limit)
{
    static _Thread_local uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 24) % limit;
}

static struct {
    const char *name;
    void (*run)(void);
} scenarios[64];
static size_t scenario_count;

void add_scenario(const char *name, void (*run)(void))
{
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

int main(int count, char **arguments)
{
    CHECK(count == 3 || count == 4);
    page = getpagesize();
    rounds = atol(arguments[2]);
    library_path = arguments[3];
    for (size_t i = 0; i < scenario_count; i++)
        if (!strcmp(scenarios[i].name, arguments[1])) {
            scenarios[i].run();
            return 0;
        }
    return LACKING;
}
