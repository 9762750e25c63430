#include "hook_library.h"

#if MT_CAN_HOOK
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

/* The layout of .eh_frame_hdr, as every linker writes it. Its first four bytes are a version and
 * three encodings. If they equal USUAL_FORMAT, the other fields are as declared here. Offsets count
 * from the start of the index. */
#define USUAL_FORMAT "\x01\x1b\x03\x3b"
typedef struct {
    char format[4];
    int32_t frames, count;
    struct {
        int32_t code, description;
    } functions[];
} unwind_index;

/* The start of a function's description (its FDE). `code` is an offset from the address of the
 * `code` field itself. */
typedef struct {
    int32_t length, common, code, size;
} description;

#ifdef __aarch64__
/* Older headers lack these. */
#define SEGMENT_PROPERTIES 0x6474e553
#define PROPERTY_FEATURES 0xc0000000u
#define FEATURE_BTI 1u
#define HARDWARE_BTI (1ul << 17)
#define PROTECTION_BTI 0x10

/* Whether the library was built for aarch64's branch target identification (BTI). If so, we must
 * pass PROTECTION_BTI when we mprotect its code, or we would turn BTI off. */
static bool asks_for_bti(const struct dl_phdr_info *library)
{
    for (int index = 0; index < library->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[index];
        if (segment->p_type != SEGMENT_PROPERTIES)
            continue;
        /* A note's header of four words, then properties: a type, a size and padded data. */
        const uint32_t *words = (const uint32_t *)(library->dlpi_addr + segment->p_vaddr);
        for (size_t at = 4; at + 2 < segment->p_memsz / 4; at += 2 + (words[at + 1] + 7) / 8 * 2)
            if (words[at] == PROPERTY_FEATURES)
                return words[at + 2] & FEATURE_BTI;
    }
    return false;
}

static int code_protection(const struct dl_phdr_info *library)
{
    bool bti = getauxval(AT_HWCAP2) & HARDWARE_BTI && asks_for_bti(library);
    return PROT_READ | PROT_EXEC | (bti ? PROTECTION_BTI : 0);
}
#else
static int code_protection(const struct dl_phdr_info *library)
{
    (void)library;
    return PROT_READ | PROT_EXEC;
}
#endif

bool mt_library_read(const struct dl_phdr_info *info, mt_library *out)
{
    uint64_t page = getpagesize();
    *out = (mt_library){.protection = code_protection(info)};
    for (int index = 0; index < info->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &info->dlpi_phdr[index];
        uint64_t start = info->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_LOAD && segment->p_flags == (PF_R | PF_X) && !out->code.end)
            out->code = (mt_range){start & -page, (end + page - 1) & -page};
        if (segment->p_type == PT_GNU_EH_FRAME && !memcmp((void *)start, USUAL_FORMAT, 4)) {
            out->unwind_index = (const uint8_t *)start;
            out->functions = ((const unwind_index *)start)->count;
        }
    }
    return out->code.end;
}

static const uint8_t *start_of(const mt_library *library, int number)
{
    const unwind_index *index = (const unwind_index *)library->unwind_index;
    return library->unwind_index + index->functions[number].code;
}

mt_range mt_function_code(const mt_library *library, int number)
{
    if (number < 0 || number >= library->functions)
        return (mt_range){0, 0};
    const unwind_index *index = (const unwind_index *)library->unwind_index;
    const description *function =
        (const description *)(library->unwind_index + index->functions[number].description);
    const uint8_t *start = start_of(library, number);
    /* If the FDE and the index disagree on the start, the FDE uses an encoding that we cannot
     * read. */
    if ((const uint8_t *)&function->code + function->code != start)
        return (mt_range){0, 0};
    return (mt_range){(uintptr_t)start, (uintptr_t)start + function->size};
}

int mt_function_at(const mt_library *library, const void *address)
{
    int low = 0, high = library->functions;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        if (start_of(library, middle) <= (const uint8_t *)address)
            low = middle;
        else
            high = middle;
    }
    return mt_holds(mt_function_code(library, low), address) ? low : -1;
}
#endif
