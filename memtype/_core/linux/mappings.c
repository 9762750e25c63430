#include "mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define MAPS "/proc/self/maps"

/* ---- The text ---- */

typedef struct {
    const char *at, *end;
} cursor;

/* Reads a number and the character after it. If the separator is a space, the end of the line is
 * accepted in its place. */
static bool read_number(cursor *text, unsigned base, char separator, uint64_t *out)
{
    const char *start = text->at;
    uint64_t value = 0;
    for (; text->at < text->end && *text->at != separator; text->at++) {
        char c = *text->at;
        unsigned digit = c >= '0' && c <= '9' ? c - '0' : c >= 'a' && c <= 'f' ? c - 'a' + 10 : 16;
        if (digit >= base || __builtin_mul_overflow(value, base, &value) ||
            __builtin_add_overflow(value, digit, &value))
            return false;
    }
    if (text->at == start || (text->at == text->end && separator != ' '))
        return false;
    text->at += text->at < text->end;
    *out = value;
    return true;
}

static bool read_bounds(cursor *text, mt_mapping *out)
{
    uint64_t end;
    if (!read_number(text, 16, '-', &out->first) || !read_number(text, 16, ' ', &end))
        return false;
    out->last = end - 1;
    return out->first < end;
}

static bool read_details(cursor *text, mt_mapping *out)
{
    const char *modes = text->at;
    if (text->end - modes < 5 || modes[4] != ' ')
        return false;
    text->at += 5;
    uint64_t major, minor;
    if (!read_number(text, 16, ' ', &out->offset) || !read_number(text, 16, ':', &major) ||
        !read_number(text, 16, ' ', &minor) || !read_number(text, 10, ' ', &out->inode))
        return false;
    out->device = makedev((unsigned)major, (unsigned)minor);
    out->readable = modes[0] == 'r';
    out->writable = modes[1] == 'w';
    out->executable = modes[2] == 'x';
    out->shared = modes[3] != 'p';
    out->anonymous = !out->inode && !out->shared;

    while (text->at < text->end && *text->at == ' ')
        text->at++;
    size_t length = (size_t)(text->end - text->at);
    length = length < sizeof out->name ? length : sizeof out->name - 1;
    memcpy(out->name, text->at, length);
    out->name[length] = '\0';
    return true;
}

typedef struct {
    int fd, error;
    size_t start, end; /* of the bytes not yet given out */
    bool overlong;     /* the rest of a line that did not fit is being skipped */
    char bytes[MT_MAPPING_NAME_SIZE + 256];
} line_reader;

/* The kernel formats only as many lines as a read asks for, so small reads can stop early. */
#define READ_SIZE 2048

/* False at the end of the text, or with `error` set. A line that does not fit is cut short. */
static bool next_line(line_reader *reader, cursor *line)
{
    for (;;) {
        char *start = reader->bytes + reader->start;
        size_t held = reader->end - reader->start;
        char *newline = memchr(start, '\n', held);
        if (newline || held == sizeof reader->bytes) {
            bool skip = reader->overlong;
            reader->overlong = !newline;
            reader->start += newline ? (size_t)(newline - start) + 1 : held;
            *line = (cursor){start, newline ? newline : start + held};
            if (skip)
                continue;
            return true;
        }
        memmove(reader->bytes, start, held);
        size_t room = sizeof reader->bytes - held;
        ssize_t count = read(reader->fd, reader->bytes + held, room < READ_SIZE ? room : READ_SIZE);
        if (count == 0 || (count < 0 && errno != EINTR)) {
            reader->error = count ? errno : 0;
            return false;
        }
        reader->start = 0;
        reader->end = held + (count > 0 ? (size_t)count : 0);
    }
}

int mt_mappings_scan(uint64_t first, uint64_t last, mt_mapping_visitor visit, void *context)
{
    line_reader reader = {.fd = open(MAPS, O_RDONLY | O_CLOEXEC)};
    if (reader.fd < 0)
        return errno == ENOENT ? ENOSYS : errno; /* ENOENT would say that nothing is mapped */
    mt_mapping mapping;
    for (cursor line; next_line(&reader, &line);) {
        bool parsed = read_bounds(&line, &mapping);
        if (parsed && mapping.last < first)
            continue;
        if (!parsed || !read_details(&line, &mapping)) {
            reader.error = EBADMSG;
            break;
        }
        if (mapping.first > last || !visit(&mapping, context) || mapping.last >= last)
            break;
    }
    close(reader.fd);
    return reader.error;
}

/* ---- PROCMAP_QUERY ---- */

/* Linux 6.11's struct procmap_query, which older headers lack. */
typedef struct {
    uint64_t size, flags, address;
    uint64_t start, end, permissions, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
} map_query;

#define QUERY_MAPPING _IOWR('f', 17, map_query)
enum { READABLE = 1, WRITABLE = 2, EXECUTABLE = 4, SHARED = 8, OR_THE_NEXT = 16 };

/* All threads share one descriptor. It is never closed, since another thread may be using it. */
enum { NOT_OPEN = -1, NO_SUCH_CALL = -2 };
static _Atomic int descriptor = NOT_OPEN;

static bool answers_queries(int fd)
{
    map_query query = {.size = sizeof query, .address = (uintptr_t)&descriptor};
    return !ioctl(fd, QUERY_MAPPING, &query) && query.start <= query.address &&
           query.address < query.end;
}

/* Replaces a descriptor that does not answer queries. The old number is not closed: the program may
 * have closed our descriptor and reused the number. */
static bool reopen(int failed)
{
    int fd = open(MAPS, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool works = answers_queries(fd);
    bool lacking = !works && errno != ENOMEM && errno != EINTR;
    if (works && (atomic_compare_exchange_strong(&descriptor, &failed, fd) || failed == fd))
        return true;
    if (lacking)
        atomic_store(&descriptor, NO_SUCH_CALL);
    close(fd);
    return works;
}

/* Returns 0, ENOENT, or ENOTSUP if the text must be read instead. */
static int ask(map_query *query)
{
    for (int tries = 0; tries < 2; tries++) {
        int fd = atomic_load(&descriptor);
        if (fd == NO_SUCH_CALL)
            break;
        if (fd >= 0 && !ioctl(fd, QUERY_MAPPING, query))
            return 0;
        if (fd >= 0 && errno == ENOENT)
            return ENOENT;
        /* The descriptor works, so the query failed on this mapping. The mapping's path may be too
         * long. */
        if ((fd >= 0 && answers_queries(fd)) || !reopen(fd))
            break;
    }
    return ENOTSUP;
}

static int query_mapping(uint64_t address, uint64_t flags, mt_mapping *out)
{
    /* A name costs the kernel an allocation, so ask for it only if the mapping is not anonymous. */
    for (bool named = false;; named = true) {
        map_query query = {.size = sizeof query, .flags = flags, .address = address};
        if (named) {
            query.name = (uintptr_t)out->name;
            query.name_size = sizeof out->name;
        }
        out->name[0] = '\0';
        int error = ask(&query);
        if (error)
            return error;
        out->first = query.start;
        out->last = query.end - 1;
        out->device = makedev(query.major, query.minor);
        out->inode = query.inode;
        out->offset = query.offset;
        out->readable = query.permissions & READABLE;
        out->writable = query.permissions & WRITABLE;
        out->executable = query.permissions & EXECUTABLE;
        out->shared = query.permissions & SHARED;
        out->anonymous = !out->inode && !out->shared;
        if (out->anonymous || named)
            return 0;
    }
}

bool mt_mappings_can_query(void)
{
    map_query query = {.size = sizeof query, .address = (uintptr_t)&descriptor};
    return !ask(&query);
}

/* After a fork, the inherited descriptor still shows the parent's mappings, so the child must open
 * its own. */
static void in_child(void)
{
    int fd = atomic_load(&descriptor);
    if (fd < 0)
        return;
    if (answers_queries(fd) || errno == ESRCH) /* ESRCH: the parent has exited already */
        close(fd);
    atomic_store(&descriptor, NOT_OPEN);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* ---- Either ---- */

static bool copy_and_stop(const mt_mapping *mapping, void *out)
{
    memcpy(out, mapping, offsetof(mt_mapping, name) + strlen(mapping->name) + 1);
    return false;
}

int mt_mapping_at(uint64_t address, mt_mapping *out)
{
    int error = query_mapping(address, 0, out);
    if (error != ENOTSUP)
        return error;
    out->last = 0;
    error = mt_mappings_scan(address, address, copy_and_stop, out);
    return error ? error : out->last ? 0 : ENOENT;
}

int mt_mappings_walk(uint64_t first, uint64_t last, mt_mapping_visitor visit, void *context)
{
    for (mt_mapping mapping;; first = mapping.last + 1) {
        int error = query_mapping(first, OR_THE_NEXT, &mapping);
        if (error == ENOTSUP)
            return mt_mappings_scan(first, last, visit, context);
        if (error || mapping.first > last || !visit(&mapping, context) || mapping.last >= last)
            return 0;
    }
}

bool mt_mapping_is_gpu(const mt_mapping *mapping)
{
    static const char *const prefixes[] = {
        "/dev/nvidia", "/dev/gdrdrv", "/dev/kfd",          "/dev/dri/",          "/dev/accel",
        "/dev/dxg",    "/dmabuf:",    "anon_inode:dmabuf", "anon_inode:i915.gem"};
    for (size_t i = 0; !mapping->anonymous && i < sizeof prefixes / sizeof *prefixes; i++)
        if (!strncmp(mapping->name, prefixes[i], strlen(prefixes[i])))
            return true;
    return false;
}
