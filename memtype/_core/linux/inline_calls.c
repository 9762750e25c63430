#include "inline_calls.h"

#include <string.h>

#include "hook_code.h"

#define LOOK_BACK (MT_CALL_CONTEXT / 2)

#if defined(__x86_64__)

/* The two bytes of `syscall` also occur inside other instructions, about once in 100 KiB, and
 * decoding whole libraries would take seconds. But a real `syscall` follows a short run of simple
 * instructions that load the arguments and put the call's number in rax. So only such runs are
 * decoded. */

#define LONGEST_RUN 64
#define LARGEST_NUMBER 1023
enum { RAX = 0, RDI = 7, NO_REGISTER = 16 };

typedef struct {
    size_t length;   /* 0 if it is not one of the simple instructions */
    unsigned target; /* the register that it writes */
    enum { CONSTANT, COPY, FROM_STACK, FROM_FIELD, COMPUTED } value;
    uint32_t operand; /* the constant, or the register that is copied */
} instruction;

static uint32_t constant_at(const uint8_t *at)
{
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* The length of a ModRM byte with the index and displacement that follow it. */
static size_t operand_length(const uint8_t *at)
{
    unsigned mode = at[0] >> 6, base = at[0] & 7;
    bool has_index = mode != 3 && base == 4;
    bool absolute = mode == 0 && (has_index ? at[1] & 7 : base) == 5;
    return 1 + has_index + (mode == 1 ? 1 : mode == 2 || absolute ? 4 : 0);
}

/* Whether a ModRM byte encodes a short offset from rbp or rsp. */
static bool on_stack(const uint8_t *at)
{
    return at[0] >> 6 == 1 && ((at[0] & 7) == 5 || ((at[0] & 7) == 4 && at[1] == 0x24));
}

/* Whether a ModRM byte encodes a memory operand: a register plus a short offset or no offset. */
static bool is_field(const uint8_t *at)
{
    return (at[0] & 7) != 4 && (at[0] >> 6 == 1 || (at[0] >> 6 == 0 && (at[0] & 7) != 5));
}

/* Decodes one instruction. It may read up to 12 bytes. */
static instruction decode(const uint8_t *at)
{
    unsigned rex = at[0] >> 4 == 4 ? at[0] : 0;
    const uint8_t *opcode = at + !!rex, *operands = opcode + 1;
    size_t head = (size_t)(operands - at), length = head + operand_length(operands);
    unsigned reg = (operands[0] >> 3 & 7) | (rex & 4) << 1;
    unsigned other = operands[0] >> 6 == 3 ? (operands[0] & 7) | (rex & 1) << 3 : NO_REGISTER;
    switch (*opcode) {
    case 0xb8 ... 0xbf: /* mov $constant, %register */
        return (instruction){head + (rex & 8 ? 8 : 4), (*opcode & 7) | (rex & 1) << 3, CONSTANT,
                             constant_at(operands)};
    case 0xc7: /* mov $constant, other */
        return (instruction){reg % 8 ? 0 : length + 4, other, CONSTANT, constant_at(at + length)};
    case 0x89: /* mov %reg, other */
        return (instruction){length, other, COPY, reg};
    case 0x8b: /* mov other, %reg */
    case 0x63: /* movslq other, %reg */
        return (instruction){length, reg,
                             other != NO_REGISTER ? COPY
                             : on_stack(operands) ? FROM_STACK
                             : is_field(operands) ? FROM_FIELD
                                                  : COMPUTED,
                             other};
    case 0x6a: /* push $constant; pop %register */
        return (instruction){(operands[1] & ~7) == 0x58 ? head + 2 : 0, operands[1] & 7, CONSTANT,
                             operands[0]};
    case 0x8d: /* lea */
    case 0x03: /* add, sub and xor, into reg */
    case 0x2b:
    case 0x33:
        return (instruction){length, reg, COMPUTED, 0};
    case 0x01: /* add, or, and, sub and xor, into other */
    case 0x09:
    case 0x21:
    case 0x29:
    case 0x31:
        return (instruction){length, other, COMPUTED, 0};
    case 0x83: /* arithmetic and shifts, with a constant of one byte */
    case 0xc1:
        return (instruction){length + 1, other, COMPUTED, 0};
    case 0x81: /* arithmetic with a constant of four bytes */
        return (instruction){length + 4, other, COMPUTED, 0};
    case 0x39: /* cmp and test */
    case 0x85:
        return (instruction){length, NO_REGISTER, COMPUTED, 0};
    case 0x70 ... 0x7f: /* a short conditional jump */
        return (instruction){head + 1, NO_REGISTER, COMPUTED, 0};
    case 0x50 ... 0x57: /* push and nop */
    case 0x90:
        return (instruction){head, NO_REGISTER, COMPUTED, 0};
    default:
        return (instruction){0};
    }
}

/* Whether simple instructions lead from `at` to exactly `call`, and leave rax alone. */
static bool leads_to(const uint8_t *at, const uint8_t *call)
{
    while (at < call) {
        instruction next = decode(at);
        if (!next.length || next.target == RAX)
            return false;
        at += next.length;
    }
    return at == call;
}

/* Whether the register `source`, which is copied to rax, was loaded with SYS_futex a little
 * earlier, as in a futex loop. Otherwise a `syscall` whose number is copied could be any call. No
 * other constant is trusted, because the instruction that loads it may belong to the previous
 * function. Nor is rdi ever trusted, because a generic wrapper gets the number in rdi from its
 * caller. */
static bool is_futex_loop(const uint8_t *start, const uint8_t *copy, unsigned source)
{
    for (const uint8_t *at = copy; at-- > start;) {
        instruction load = decode(at);
        if (load.length && load.value == CONSTANT && load.target == source &&
            load.operand <= LARGEST_NUMBER)
            return load.operand == SYS_futex && source != RDI;
    }
    return false;
}

/* Whether the two bytes of `syscall` could really be part of a 32-bit offset. If they are, the
 * offset's top byte comes one or two bytes after them. For an offset within 16 MiB either way, that
 * byte is 0 or 0xff. */
static bool looks_like_offset(const uint8_t *call)
{
    return call[2] == 0 || call[2] == 0xff || call[3] == 0 || call[3] == 0xff;
}

/* Whether the two bytes of `syscall` could really be the top half of the offset in a rip-relative
 * 64-bit lea or load. Such an offset is about 81 MiB, so it occurs in large libraries like LLVM. */
static bool looks_like_far_operand(const uint8_t *start, const uint8_t *call)
{
    return call - start >= 5 && (call[-5] == 0x48 || call[-5] == 0x4c) &&
           (call[-4] == 0x8d || call[-4] == 0x8b) && (call[-3] & 0xc7) == 5;
}

/* `start` is the first byte that may be read. */
static bool is_memory_call(const uint8_t *start, const uint8_t *call)
{
    bool doubtful = looks_like_offset(call) || looks_like_far_operand(start, call);
    for (const uint8_t *at = call; at-- > start && call - at <= LONGEST_RUN;) {
        instruction first = decode(at);
        if (!first.length || first.target != RAX || at + first.length > call)
            continue;
        bool leads = leads_to(at + first.length, call);
        /* The byte before `at` may be a REX prefix that belongs to this instruction. The
         * instruction could then write r8, and not rax. */
        bool prefixed = at > start && at[-1] >> 4 == 4 && decode(at - 1).length;
        if (first.value == CONSTANT && mt_is_hooked_call(first.operand) &&
            (leads || !(doubtful || prefixed)))
            return true;
        /* A load from a field does not count if it is just the two bytes before `syscall`. All four
         * bytes together could really be a 32-bit offset in some other instruction. */
        if (leads &&
            (first.value == FROM_STACK ||
             (first.value == FROM_FIELD && !doubtful && call - at > 2) ||
             (first.value == COPY && !prefixed && !is_futex_loop(start, at, first.operand))))
            return true;
    }
    return false;
}

bool mt_has_inline_memory_call(const uint8_t *code, size_t size, bool starts_here)
{
    const size_t tail = 16; /* for decode to read */
    for (size_t at = starts_here ? 1 : LOOK_BACK; at + tail < size; at++) {
        const uint8_t *second = memchr(code + at, 0x05, size - tail - at);
        if (!second)
            break;
        at = (size_t)(second - code);
        if (second[-1] == 0x0f &&
            is_memory_call(at > LOOK_BACK ? second - LOOK_BACK : code, second - 1))
            return true;
    }
    return false;
}

#elif defined(__aarch64__)

#define SVC 0xd4000001u

/* The number is in x8. If no constant is moved there a little earlier, this could be any system
 * call. */
static bool is_memory_call(const uint32_t *words, size_t call)
{
    for (size_t at = call; at-- > 0 && call - at <= LOOK_BACK / 4 && words[at] != SVC;)
        if ((words[at] & 0x7fe0001f) == 0x52800008) /* movz w8 or x8 */
            return mt_is_hooked_call(words[at] >> 5 & 0xffff);
    return true;
}

bool mt_has_inline_memory_call(const uint8_t *code, size_t size, bool starts_here)
{
    const uint32_t *words = (const uint32_t *)code;
    for (size_t at = starts_here ? 0 : LOOK_BACK / 4; at < size / 4; at++)
        if (words[at] == SVC && is_memory_call(words, at))
            return true;
    return false;
}

#else /* there are no hooks here, so nobody asks */

bool mt_has_inline_memory_call(const uint8_t *code, size_t size, bool starts_here)
{
    (void)code, (void)size, (void)starts_here;
    return true;
}

#endif
