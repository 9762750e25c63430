/* Libraries are found through the kernel's list of mappings, not the loader's. The kernel lists a
 * library before its code can run, and its list includes libraries loaded by dlmopen. Reading the
 * kernel's list also takes no lock that Python code may hold. */
#include "libraries.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "hook_marks.h"
#include "hook_patchers.h"
#include "hook_state.h"
#include "inline_calls.h"
#include "mappings.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PART_SIZE (256u << 10)
#define HEAD_SIZE 4096

/* The libraries that are never searched, given as prefixes of their file names. */
static const char *const exempt[] = {
    /* These libraries are assumed to go through libc. Searching them would take from milliseconds
     * to seconds. */
    "libtorch_", "libc10", "libjax_common.", "_multiarray_umath.", "libscipy_openblas",
    "libopenblas", "libmkl_", "libcuda.", "libcublas", "libcudnn", "libcufft", "libcurand",
    "libcusolver", "libcusparse", "libnccl.", "libnvJitLink", "libnvrtc", "libpython3",
    /* liburing, which NIXL loads, makes direct calls only for its own rings, never for a program's
     * buffers. */
    "liburing",
    /* The only memory system call that libucm makes directly is brk, and the hooks patch that
     * site. */
    "libucm.", "libucm-"};

static _Atomic(mt_unheard *) unheard;
static _Atomic bool malloc_is_unheard;
static _Atomic uint64_t seen_count; /* the value of mt_code_count before the last complete search */
static uintptr_t allocator_functions[3];

/* The lock covers `part`, and adding to `unheard`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Alignas(8) uint8_t part[PART_SIZE];

static const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_exempt(const mt_mapping *mapping)
{
    mt_range range = {mapping->first, mapping->last + 1};
    /* memtype's own direct system calls are the ones that the hooks make, so none is missed. */
    bool is_ours = strstr(mapping->name, "/memtype/_core.");
    if (is_ours || mt_overlap(range, mt_hooks.code[MT_LIBC_CODE]) ||
        mt_overlap(range, mt_hooks.code[MT_LOADER_CODE]))
        return true;
    const char *name = file_name(mapping->name);
    for (size_t i = 0; i < COUNT(exempt); i++)
        if (!strncmp(name, exempt[i], strlen(exempt[i])))
            return true;
    return false;
}

/* The kernel copies the code into `part`, so a dlclose on another thread gives EFAULT and not a
 * crash. QEMU lacks process_vm_readv and a seccomp filter may forbid it, so /proc/self/mem is the
 * fallback. */
static ssize_t read_part(uint64_t at, size_t size)
{
    struct iovec to = {part, size}, from = {(void *)at, size};
    ssize_t got = process_vm_readv(getpid(), &to, 1, &from, 1, 0);
    if (got >= 0 || errno == EFAULT)
        return got;
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (memory < 0)
        return -1;
    got = pread(memory, part, size, (off_t)at);
    close(memory);
    errno = EFAULT;
    return got;
}

/* The offset at which the last section of instructions ends, or 0 if the file does not say. */
static uint64_t end_of_instructions(int file, const Elf64_Ehdr *header)
{
    size_t size = header->e_shnum * sizeof(Elf64_Shdr);
    if (!header->e_shoff || header->e_shentsize != sizeof(Elf64_Shdr) || size > PART_SIZE ||
        pread(file, part, size, (off_t)header->e_shoff) != (ssize_t)size)
        return 0;
    uint64_t end = 0;
    for (size_t at = 0; at < size; at += sizeof(Elf64_Shdr)) {
        Elf64_Shdr section;
        memcpy(&section, part + at, sizeof section);
        uint64_t after = section.sh_offset + section.sh_size;
        if (after < section.sh_offset || (!at && section.sh_type != SHT_NULL))
            return 0; /* the table is damaged */
        if (section.sh_flags & SHF_EXECINSTR && after > end)
            end = after;
    }
    return end;
}

/* Where to stop reading. Some linkers put the ELF header, the code and the constants in one
 * executable mapping, and megabytes of constants hold bytes that look like a call. The file's
 * section table says where the code ends. The file may have been replaced since it was mapped, so
 * the table is used only if the file and the mapping have the same first HEAD_SIZE bytes. */
static uint64_t end_of_code(const mt_mapping *mapping)
{
    Elf64_Ehdr header;
    uint64_t whole = mapping->last + 1, end = 0;
    if (read_part(mapping->first, HEAD_SIZE) != HEAD_SIZE || memcmp(part, ELFMAG, SELFMAG))
        return whole;
    memcpy(&header, part, sizeof header);
    int file = open(mapping->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return whole;
    if (pread(file, part + HEAD_SIZE, HEAD_SIZE, 0) == HEAD_SIZE &&
        !memcmp(part, part + HEAD_SIZE, HEAD_SIZE))
        end = end_of_instructions(file, &header);
    close(file);
    /* Read a little past the code's end, since recognising a system call needs the bytes after
     * it. */
    return end && end < whole - mapping->first - MT_CALL_CONTEXT
               ? mapping->first + end + MT_CALL_CONTEXT
               : whole;
}

/* Whether the code makes its own memory system calls. Code that cannot be read is assumed to make
 * them. */
static bool makes_own_calls(const mt_mapping *mapping)
{
    uint64_t end = end_of_code(mapping);
    for (uint64_t at = mapping->first;; at += PART_SIZE - MT_CALL_CONTEXT) {
        uint64_t left = end - at;
        ssize_t size = read_part(at, left < PART_SIZE ? left : PART_SIZE);
        if (size < 0)
            return errno != EFAULT || !mapping->readable;
        if (mt_has_inline_memory_call(part, (size_t)size, at == mapping->first))
            return true;
        if (size < PART_SIZE || left == PART_SIZE)
            return false;
    }
}

/* False if there is no memory. */
static bool add_unheard(const char *path)
{
    _Atomic(mt_unheard *) *link = &unheard;
    for (mt_unheard *known; (known = atomic_load(link)); link = &known->next)
        if (!strcmp(known->path, path))
            return true;
    mt_unheard *library = calloc(1, sizeof *library);
    char *copy = strdup(path), *refusal;
    if (!library || !copy ||
        asprintf(&refusal,
                 "%s makes its own memory system calls, this memory could be its own, and "
                 "userfaultfd is not watching it: use Registry.keep",
                 file_name(path)) < 0) {
        free(library);
        free(copy);
        return false;
    }
    library->path = copy;
    library->refusal = refusal;
    atomic_store(link, library);
    return true;
}

/* Searches one mapping. Code from a JIT compiler is skipped: it makes system calls through its
 * runtime library, which is searched. */
static bool look_at(const mt_mapping *mapping, void *finished)
{
    mt_range code = {mapping->first, mapping->last + 1}, gap;
    if (!mapping->executable || mapping->anonymous || mapping->shared || is_exempt(mapping) ||
        (code.end <= MT_USUAL_TOP && !mt_marks_find_gap(MT_MARK_SEARCHED, code, &gap)))
        return true;
    /* Mark the code before reading it. If new code replaces the old meanwhile, the hook clears the
     * mark, and the next search reads the new code. */
    mt_marks_set(MT_MARK_SEARCHED, code);
    if (makes_own_calls(mapping)) {
        for (size_t i = 0; i < COUNT(allocator_functions); i++)
            if (mapping->first <= allocator_functions[i] && allocator_functions[i] <= mapping->last)
                atomic_store(&malloc_is_unheard, true);
        if (!add_unheard(mapping->name)) {
            mt_marks_clear(1u << MT_MARK_SEARCHED, code);
            return *(bool *)finished = false;
        }
    }
    return true;
}

const mt_unheard *mt_unheard_libraries(void)
{
    static const mt_unheard unseen = {
        .path = "(unknown)",
        .refusal = "the loaded libraries could not be examined, for lack of memory or descriptors"};
    uint64_t count = mt_code_count();
    bool finished = true;
    if (count != atomic_load(&seen_count)) {
        pthread_mutex_lock(&lock);
        if (count > atomic_load(&seen_count)) {
            finished = !mt_mappings_scan(0, UINT64_MAX, look_at, &finished) && finished;
            if (finished)
                atomic_store(&seen_count, count);
        }
        pthread_mutex_unlock(&lock);
    }
    const mt_unheard *first = atomic_load(&unheard);
    return first || finished ? first : &unseen;
}

bool mt_malloc_is_unheard(void) { return atomic_load(&malloc_is_unheard); }

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void set_up(void)
{
    /* These addresses show which library holds the allocator. If the program takes a function's
     * address, dlsym gives a stub in the program instead. So look up several functions, in the hope
     * that at least one gives the library. */
    static const char *const names[] = {"malloc", "calloc", "free"};
    for (size_t i = 0; i < COUNT(names); i++)
        allocator_functions[i] = (uintptr_t)dlsym(RTLD_DEFAULT, names[i]);
    pthread_atfork(before_fork, after_fork, after_fork);
}
