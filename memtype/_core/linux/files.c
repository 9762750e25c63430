#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "file_lookup.h"
#include "file_shadow.h"
#include "prefault.h"
#include "ranges/intervals.h"

#define WRITES_TO_DISK                                                                           \
    "the kernel can miss a device's writes to a mapped file on disk: ask for read access only, " \
    "or use Registry.keep"
#define TOO_MANY "too many mapped files are being checked: raise ulimit -n, or use Registry.keep"
#define NO_SHADOW                                                                                 \
    "the mapped file cannot be mapped again, or /proc/self/pagemap cannot be read, so its pages " \
    "cannot be checked: use Registry.keep"
#define NO_PAGES "the range lies past the end of its file, or there is no room for its pages"

/* We take at most an eighth of the descriptors that the process may have, and at most this many. */
#define MOST_FILES 512

#define SECOND 1000000000
#define NO_CTIME INT64_MIN

/* A slot is in use while it has users, and only then may its other fields be read. */
typedef struct {
    /* counts the file's marks and running sweeps; changed under `slots_lock` */
    _Atomic size_t users;
    uint64_t device, inode;
    mt_opened_file opened;
    /* Set once the descriptor has been closed, by the program or after a fork. Its number may now
     * belong to another file, so we must not close it. The slot takes no new marks. */
    bool retired;
    bool inherited; /* set in a forked child: the shadow is gone, and `marks` may be half changed */
    bool had_huge_pages;     /* what may_have_huge_pages said when the file was opened */
    _Atomic int64_t checked; /* the ctime at which every mark was last checked */

    pthread_mutex_t lock; /* protects the fields below */
    mt_shadow shadow;
    mt_intervals marks; /* each mt_file_mark that is still listening, by page number */
    int64_t checking;   /* the ctime at which the pages before `next_page` were checked */
    uint64_t next_page;
} mapped_file;

struct mt_file_mark {
    mt_interval pages;
    mapped_file *file;
    uint64_t origin; /* the address that the file's first byte would have in this mapping */
    bool shared;
    _Atomic bool lost;
    mt_file_listener listener;
    void *context;
};

static mapped_file files[MOST_FILES];
static _Atomic size_t slots_used; /* no slot at or above this index has ever been used */
static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t higher(uint64_t a, uint64_t b) { return a > b ? a : b; }

/* ---- The ctime ---- */

/* This call is most of the cost of a hit. Some versions of glibc turn fstat into fstatat, which
 * also copies a path. */
static int plain_fstat(int fd, struct stat *out)
{
#if defined(__x86_64__) || defined(__aarch64__) /* where libc's struct stat is the kernel's */
    return (int)syscall(SYS_fstat, fd, out);
#else
    return fstat(fd, out);
#endif
}

/* The program may have closed the descriptor and opened something else under its number. */
static bool stat_file(const mapped_file *file, struct stat *out)
{
    return !plain_fstat(file->opened.fd, out) && out->st_ino == file->inode &&
           out->st_dev == file->device;
}

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * SECOND + time.tv_nsec; }

static bool is_unchanged(const mapped_file *file)
{
    struct stat now;
    return stat_file(file, &now) && nanoseconds(now.st_ctim) == file->checked;
}

/* Returns the file's ctime, or NO_CTIME if the ctime is so recent that the file could still lose
 * pages without getting a new one.
 *
 * tmpfs sets the ctime after it drops pages. But a coarse ctime changes only once a clock tick, so
 * it is trusted only when its tick is over. A file system on disk sets the ctime first, and may
 * still be dropping pages afterwards. So on disk the ctime is trusted only once it is a second old.
 * That wait also covers ctimes with a resolution of one second. */
static int64_t settled_ctime(const mapped_file *file)
{
    /* Read the clock first, so that any change after the stat gets a ctime no earlier than
     * `now`. */
    int64_t now = nanoseconds(mt_file_clock());
    struct stat status;
    if (!stat_file(file, &status))
        return NO_CTIME;
    int64_t ctime = nanoseconds(status.st_ctim);
    bool settled =
        file->opened.on_disk ? now - ctime >= SECOND : file->opened.fine_grained || now > ctime;
    return settled ? ctime : NO_CTIME;
}

/* Whether the file may have huge pages: either its file system allocates huge pages, or some tmpfs
 * file has huge pages now. */
static bool may_have_huge_pages(const mapped_file *file)
{
    struct stat status;
    char line[128];
    unsigned long kilobytes = 0;
    FILE *counts = fopen("/proc/meminfo", "re");
    if (!counts)
        return true;
    while (fgets(line, sizeof line, counts) && sscanf(line, "ShmemHugePages: %lu", &kilobytes) != 1)
        ;
    fclose(counts);
    return kilobytes || !stat_file(file, &status) || status.st_blksize > getpagesize();
}

/* ---- The slots ---- */

static size_t slot_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur / 8 > MOST_FILES)
        return MOST_FILES;
    return limit.rlim_cur / 8;
}

/* `slots_lock` is held. Gives the file's slot with one more user, or NULL. */
static mapped_file *share_slot(const mt_mapping *mapping)
{
    for (mapped_file *file = files; file < files + slots_used; file++) {
        if (file->inode != mapping->inode || file->device != mapping->device || !file->users ||
            file->retired)
            continue;
        struct stat now;
        if ((file->retired = !stat_file(file, &now)))
            continue;
        file->users++;
        return file;
    }
    return NULL;
}

/* `slots_lock` is held. */
static mapped_file *free_slot(void)
{
    for (mapped_file *file = files, *end = files + slot_limit(); file < end; file++)
        if (!file->users)
            return file;
    return NULL;
}

/* `slots_lock` is held. */
static mapped_file *fill_slot(const mt_mapping *mapping, mt_opened_file opened, mt_shadow shadow)
{
    /* The kernel has just given us this number, so an older slot's descriptor with the same number
     * must have been closed. */
    for (mapped_file *file = files; file < files + slots_used; file++)
        file->retired |= file->opened.fd == opened.fd;
    mapped_file *file = free_slot();
    if (!file)
        return NULL;
    slots_used = higher(slots_used, file - files + 1);
    *file = (mapped_file){.device = mapping->device,
                          .inode = mapping->inode,
                          .opened = opened,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .shadow = shadow,
                          .checking = NO_CTIME};
    file->checked = settled_ctime(file);
    file->had_huge_pages = !opened.on_disk && may_have_huge_pages(file);
    file->users = 1; /* set last, so that a fork in between finds the slot free, not half filled */
    return file;
}

static const char *use_file(const mt_mapping *mapping, mapped_file **out)
{
    pthread_mutex_lock(&slots_lock);
    *out = share_slot(mapping);
    bool full = !*out && !free_slot();
    pthread_mutex_unlock(&slots_lock);
    if (*out || full)
        return full ? TOO_MANY : NULL;

    mt_opened_file opened;
    mt_shadow shadow = {0};
    /* Outside the lock, since opening a path can be slow. */
    const char *refusal = mt_file_open(mapping, &opened);
    if (refusal)
        return refusal;
    if (!mt_shadow_open(&shadow, opened.fd)) {
        close(opened.fd);
        return NO_SHADOW;
    }
    pthread_mutex_lock(&slots_lock);
    bool unneeded = (*out = share_slot(mapping)) || !(*out = fill_slot(mapping, opened, shadow));
    pthread_mutex_unlock(&slots_lock);
    if (unneeded) {
        close(opened.fd);
        mt_shadow_close(&shadow);
    }
    return *out ? NULL : TOO_MANY;
}

static void leave_file(mapped_file *file)
{
    struct stat now;
    pthread_mutex_lock(&slots_lock);
    bool last = !--file->users, ours = last && !file->retired && stat_file(file, &now);
    int fd = file->opened.fd;
    mt_shadow shadow = last ? file->shadow : (mt_shadow){0};
    pthread_mutex_unlock(&slots_lock);
    mt_shadow_close(&shadow);
    /* The program may have closed our descriptor and reopened this file under the same number. The
     * O_PATH flag tells the two apart: we use it, and the program is unlikely to. */
    if (ours && fcntl(fd, F_GETFL) & O_PATH)
        close(fd);
}

/* ---- Looking for lost pages ---- */

/* Why a page has no entry in the shadow: the page tables could not be read, a huge page may have
 * been split, or the page was taken out of the file. A split clears entries but leaves the pages in
 * memory. So if the file may have huge pages, only a page that is no longer in memory counts as
 * TAKEN_OUT. */
typedef enum { UNREADABLE, MAYBE_SPLIT, TAKEN_OUT } finding;

/* Whether a finding proves that a page of the mark is gone. A page past the end of the file is
 * always gone. A punched hole is proof only for a shared mapping, because a private mapping keeps
 * its own copy of the page. */
static bool loss_is_certain(const mt_file_mark *mark, uint64_t page, finding found)
{
    if (found == UNREADABLE)
        return false;
    struct stat status;
    struct sysinfo system;
    if (stat_file(mark->file, &status) && (uint64_t)status.st_size <= page * getpagesize())
        return true;
    return found == TAKEN_OUT && mark->shared && !mark->file->opened.on_disk && !sysinfo(&system) &&
           !system.totalswap;
}

/* The file's lock is held. */
static void report_loss(mapped_file *file, uint64_t first, uint64_t last, finding found)
{
    MT_EACH_OVERLAPPING(node, &file->marks, first, last) {
        mt_file_mark *mark = MT_CONTAINER(node, mt_file_mark, pages);
        uint64_t from = higher(first, node->first), to = lower(last, node->last),
                 size = getpagesize();
        mark->lost =
            !mark->listener(mark->context, mark->origin + from * size,
                            mark->origin + (to + 1) * size - 1, loss_is_certain(mark, to, found));
        if (mark->lost)
            mt_intervals_remove(&file->marks, node);
    }
}

/* Moves *at to the next run of pages that are not present, and returns the run's length, or 0 if
 * there is none. */
static uint64_t next_gap(const bool *present, uint64_t count, uint64_t *at)
{
    while (*at < count && present[*at])
        ++*at;
    uint64_t end = *at;
    while (end < count && !present[end])
        end++;
    return end - *at;
}

/* The file's lock is held. Reports pages that have no entry in the shadow. Those that are no longer
 * in memory are the best evidence of a loss, so they are reported first. Most marks stop listening
 * after one report, and would otherwise hear only the less certain news. */
static void report_gap(mapped_file *file, uint64_t first, uint64_t count, const bool *resident)
{
    if (!mt_intervals_next(&file->marks, NULL, first + count - 1, first))
        return;
    for (uint64_t at = 0, hole; (hole = next_gap(resident, count, &at)); at += hole)
        report_loss(file, first + at, first + at + hole - 1, TAKEN_OUT);
    bool absent[MT_SHADOW_WINDOW];
    bool split = file->opened.on_disk || file->had_huge_pages || may_have_huge_pages(file);
    for (uint64_t i = 0; i < count; i++)
        absent[i] = !resident[i];
    for (uint64_t at = 0, run; (run = next_gap(absent, count, &at)); at += run)
        report_loss(file, first + at, first + at + run - 1, split ? MAYBE_SPLIT : TAKEN_OUT);
}

/* The file's lock is held. Checks up to one window of pages, and gives the page after them. */
static uint64_t check_window(mapped_file *file, uint64_t first, uint64_t last)
{
    bool present[MT_SHADOW_WINDOW], resident[MT_SHADOW_WINDOW];
    uint64_t count = lower(last - first + 1, MT_SHADOW_WINDOW);
    if (!mt_shadow_read(&file->shadow, first, count, present))
        report_loss(file, first, first + count - 1, UNREADABLE);
    else
        for (uint64_t at = 0, gap; (gap = next_gap(present, count, &at)); at += gap) {
            mt_shadow_resident(&file->shadow, first + at, gap, resident);
            report_gap(file, first + at, gap, resident);
        }
    return first + count;
}

/* The file's lock is held. Checks the next window of pages that has a mark. Returns false if there
 * is no such window. */
static bool check_next(mapped_file *file, uint64_t *page)
{
    mt_interval *mark = mt_intervals_next(&file->marks, NULL, UINT64_MAX, *page);
    if (mark)
        *page = check_window(file, higher(*page, mark->first), file->shadow.pages - 1);
    return mark;
}

/* Takes one step in checking all of the file's marked pages, after the file's ctime has changed to
 * `ctime`. A step checks up to MT_SHADOW_WINDOW pages. Returns whether more steps are needed. After
 * the last step, a hit needs only an fstat. Working in steps means that no hit has to check all of
 * a large file, or wait long for the file's lock. */
static bool advance(mapped_file *file, int64_t ctime, bool first_step)
{
    pthread_mutex_lock(&file->lock);
    if (first_step && file->checking != ctime)
        file->checking = ctime, file->next_page = 0;
    bool more = file->checking == ctime && check_next(file, &file->next_page);
    if (!more && file->checking == ctime)
        file->checked = ctime;
    pthread_mutex_unlock(&file->lock);
    return more;
}

void mt_file_mark_test(mt_file_mark *mark, uint64_t first, uint64_t last)
{
    mapped_file *file = mark->file;
    if (file->inherited && !atomic_exchange(&mark->lost, true))
        mark->listener(mark->context, 0, UINT64_MAX, false);
    if (file->inherited || is_unchanged(file))
        return;
    int64_t ctime = settled_ctime(file);
    uint64_t size = getpagesize(), start = mark->origin + mark->pages.first * size;
    uint64_t page = (higher(first, start) - mark->origin) / size;
    last = lower(mark->pages.last, (higher(last, start) - mark->origin) / size);
    /* Check the caller's pages, one window at a time. After each window, also take two steps
     * towards checking the whole file, so that later hits need only an fstat. Two steps are enough
     * to finish a small file in its first test. */
    for (bool lost = false, more = ctime != NO_CTIME, begun = false; !lost && page <= last;) {
        pthread_mutex_lock(&file->lock);
        if (!(lost = mark->lost))
            page = check_window(file, page, last);
        pthread_mutex_unlock(&file->lock);
        for (int i = 0; more && i < 2; i++, begun = true)
            more = advance(file, ctime, !begun);
    }
}

static void sweep_file(mapped_file *file)
{
    int64_t ctime = settled_ctime(file);
    uint64_t page = 0;
    for (bool more = true; more;) {
        pthread_mutex_lock(&file->lock);
        more = check_next(file, &page);
        pthread_mutex_unlock(&file->lock);
    }
    file->checked = ctime;
}

void mt_files_sweep(void)
{
    for (mapped_file *file = files; file < files + slots_used; file++) {
        pthread_mutex_lock(&slots_lock);
        bool used = file->users && !file->inherited;
        file->users += used;
        pthread_mutex_unlock(&slots_lock);
        if (!used)
            continue;
        if (!is_unchanged(file))
            sweep_file(file);
        leave_file(file);
    }
}

/* ---- Marks ---- */

/* Faults pages in through the program's own mapping, so that the mapping's madvise settings decide
 * the page size. If the pages do not fit in memory, this refuses to watch them. That does not rule
 * out registering them, since some registrars pin nothing. */
static const char *bring_in(const mapped_file *file, uint64_t first, uint64_t last)
{
    struct stat status;
    if (!file->opened.on_disk && stat_file(file, &status) &&
        status.st_blocks * 512 >= status.st_size)
        return NULL;
    if (mt_prefault(first, last, MT_CALLERS_NODE) == ENOMEM)
        return NO_PAGES;
    mt_populate(first, last, false);
    return NULL;
}

/* The file's lock is held. Maps a window of pages into the shadow. Doing so refills the empty
 * entries that are the only evidence of lost pages, so the marks already on those pages must be
 * told of the loss now. The exception is an unchanged file on disk: there an empty entry only means
 * that the kernel reclaimed the page, which is no loss. */
static const char *fill_window(mapped_file *file, uint64_t first, uint64_t count)
{
    bool present[MT_SHADOW_WINDOW], resident[MT_SHADOW_WINDOW];
    if (!mt_shadow_read(&file->shadow, first, count, present))
        return NO_SHADOW;
    for (uint64_t at = 0, gap; (gap = next_gap(present, count, &at)); at += gap) {
        mt_shadow_resident(&file->shadow, first + at, gap, resident); /* before holes are filled */
        bool filled = mt_shadow_fill(&file->shadow, first + at, gap);
        if (!file->opened.on_disk || !is_unchanged(file))
            report_gap(file, first + at, gap, resident);
        if (!filled)
            return NO_PAGES;
    }
    return NULL;
}

/* Fills the shadow for a new mark, one window at a time. The lock is released between windows, and
 * another thread may then find a loss in a window that is already filled. So the mark is extended
 * over each window at once, to be told of such a loss. */
static const char *watch_pages(mt_file_mark *mark, uint64_t last)
{
    mapped_file *file = mark->file;
    const char *refusal = NULL;
    for (uint64_t page = mark->pages.first, count; !refusal && page <= last; page += count) {
        count = lower(last - page + 1, MT_SHADOW_WINDOW);
        pthread_mutex_lock(&file->lock);
        refusal =
            mt_shadow_grow(&file->shadow, last + 1) ? fill_window(file, page, count) : NO_SHADOW;
        if (page > mark->pages.first && !mark->lost)
            mt_intervals_remove(&file->marks, &mark->pages);
        mark->pages.last = page + count - 1;
        if (!mark->lost)
            mt_intervals_add(&file->marks, &mark->pages);
        pthread_mutex_unlock(&file->lock);
    }
    return refusal;
}

const char *mt_file_mark_take(const mt_mapping *mapping, uint64_t first, uint64_t last, bool writes,
                              mt_file_listener listener, void *context, mt_file_mark **out)
{
    mapped_file *file;
    *out = NULL;
    const char *refusal = use_file(mapping, &file);
    if (refusal)
        return refusal;
    /* A device's writes to a file on disk are a problem only in a shared mapping. Pinning a private
     * mapping for writing copies its pages, so the writes never reach the file. */
    refusal = writes && mapping->shared && file->opened.on_disk ? WRITES_TO_DISK
                                                                : bring_in(file, first, last);
    mt_file_mark *mark = refusal ? NULL : malloc(sizeof *mark);
    if (!mark) {
        leave_file(file);
        return refusal ?: NO_PAGES;
    }
    uint64_t origin = mapping->first - mapping->offset, size = getpagesize();
    *mark = (mt_file_mark){.pages.first = (first - origin) / size,
                           .file = file,
                           .origin = origin,
                           .shared = mapping->shared,
                           .listener = listener,
                           .context = context};
    if ((refusal = watch_pages(mark, (last - origin) / size)))
        mt_file_mark_drop(mark);
    else
        *out = mark;
    return refusal;
}

void mt_file_mark_drop(mt_file_mark *mark)
{
    if (!mark)
        return;
    mapped_file *file = mark->file;
    if (!file->inherited) {
        pthread_mutex_lock(&file->lock);
        if (!mark->lost)
            mt_intervals_remove(&file->marks, &mark->pages);
        pthread_mutex_unlock(&file->lock);
    }
    free(mark);
    leave_file(file);
}

/* In a forked child, each mark ends at its first test. The child closes the files, so that its
 * descriptors do not keep the files' storage alive. */
static void in_child(void)
{
    pthread_mutex_init(&slots_lock, NULL);
    for (mapped_file *file = files; file < files + slots_used; file++) {
        struct stat now;
        if (file->users && !file->retired && stat_file(file, &now) &&
            fcntl(file->opened.fd, F_GETFL) & O_PATH)
            close(file->opened.fd);
        file->retired = file->inherited = true;
        file->shadow.start = NULL;
    }
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
