#include "hook_entry.h"

#if defined(__x86_64__)
#define TEXT(...) #__VA_ARGS__
#define EXPANDED(...) TEXT(__VA_ARGS__)

/* The .cfi lines describe a frame that was called from the site, so backtraces pass through it. The
 * code is entered and left by jumps, so a shadow stack is left unchanged. */
// clang-format off
__asm__(
    ".pushsection .text\n"
    ".p2align 4\n"
    ".globl mt_entry_any_call, mt_entry_hooked_call\n"
    ".hidden mt_entry_any_call, mt_entry_hooked_call\n"
    ".type mt_entry_any_call, @function\n"
    "mt_entry_any_call:\n"
    "   .cfi_startproc\n"
    "   .cfi_def_cfa %rsp, 0\n"
    "   .cfi_register %rip, %r11\n"
    "   endbr64\n"
    "   .irp number, " EXPANDED(MT_HOOKED_CALLS) "\n"
    "   cmp $\\number, %eax\n"
    "   je mt_entry_hooked_call\n"
    "   .endr\n"
    /* Any other call goes back to the site's own `syscall`, with the stack untouched. */
    "   lea -2(%r11), %rcx\n"
    "   notrack jmp *%rcx\n"

    "mt_entry_hooked_call:\n"
    "   endbr64\n"
    /* The site's function may keep data in the 128 bytes below its stack pointer. */
    "   lea -128(%rsp), %rsp;   .cfi_def_cfa_offset 128\n"
    "   push %r11;              .cfi_def_cfa_offset 136; .cfi_offset %rip, -136\n"
    "   push %rbp;              .cfi_def_cfa_offset 144; .cfi_offset %rbp, -144\n"
    "   mov %rsp, %rbp;         .cfi_def_cfa_register %rbp\n"
    /* Save the six argument registers. No other register needs saving: apart from these, whatever C
     * may destroy, `syscall` destroys too. */
    "   push %r9; push %r8; push %r10; push %rdx; push %rsi; push %rdi\n"
    "   mov %eax, %edi\n"
    "   mov %rsp, %rsi\n"
    "   and $-16, %rsp\n"
    "   call mt_hook\n"
    "   lea -48(%rbp), %rsp\n"
    "   pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9\n"
    "   pop %rbp;               .cfi_def_cfa %rsp, 136; .cfi_restore %rbp\n"
    "   pop %r11;               .cfi_def_cfa_offset 128; .cfi_register %rip, %r11\n"
    "   lea 128(%rsp), %rsp;    .cfi_def_cfa_offset 0\n"
    "   notrack jmp *%r11\n"
    "   .cfi_endproc\n"
    ".size mt_entry_any_call, . - mt_entry_any_call\n"
    ".popsection\n");
// clang-format on

#elif defined(__aarch64__)
#define VECTOR_REGISTERS \
    "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

/* The stub has pushed x16 and x30, and has called this code. The stub also holds the address after
 * the site, 12 bytes past our return address.
 *
 * The .cfi lines make backtraces skip the stub, by giving the address after the site as the return
 * address. They name x16 as the register that holds it, which leaves x30 free to describe the value
 * that x30 had at the site. */
// clang-format off
__asm__(
    ".pushsection .text\n"
    ".p2align 4\n"
    ".globl mt_entry_any_call, mt_entry_hooked_call\n"
    ".hidden mt_entry_any_call, mt_entry_hooked_call\n"
    ".type mt_entry_hooked_call, %function\n"
    "mt_entry_any_call:\n"
    "mt_entry_hooked_call:\n"
    "   .cfi_startproc\n"
    "   .cfi_return_column x16\n"
    "   .cfi_def_cfa sp, 16\n"
    "   .cfi_offset x30, -8\n"
    "   .cfi_undefined x16\n"
    "   hint 34\n" /* bti c */
    "   ldr x16, [x30, #12];            .cfi_same_value x16\n"
    "   sub sp, sp, #176;               .cfi_def_cfa_offset 192\n"
    "   stp x16, x30, [sp, #160];       .cfi_offset x16, -32\n"
    /* Save x0 to x5, which hold the arguments, and every other register that C may destroy but
     * `svc` preserves. */
    "   stp x0, x1, [sp];         stp x2, x3, [sp, #16];    stp x4, x5, [sp, #32]\n"
    "   stp x6, x7, [sp, #48];    stp x8, x9, [sp, #64];    stp x10, x11, [sp, #80]\n"
    "   stp x12, x13, [sp, #96];  stp x14, x15, [sp, #112]; stp x17, x18, [sp, #128]\n"
    "   mrs x9, nzcv;             str x9, [sp, #144]\n"
    "   mov w0, w8\n"
    "   mov x1, sp\n"
    "   .irp n, " VECTOR_REGISTERS "\n"
    "   str q\\n, [sp, #-16]!;          .cfi_adjust_cfa_offset 16\n"
    "   .endr\n"
    "   bl mt_hook\n"
    "   .irp n, " VECTOR_REGISTERS "\n"
    "   ldr q\\n, [sp, #(31 - \\n) * 16]\n"
    "   .endr\n"
    "   add sp, sp, #32 * 16;           .cfi_def_cfa_offset 192\n"
    "   ldr x9, [sp, #144];       msr nzcv, x9\n"
    "   ldr x1, [sp, #8];         ldp x2, x3, [sp, #16];    ldp x4, x5, [sp, #32]\n"
    "   ldp x6, x7, [sp, #48];    ldp x8, x9, [sp, #64];    ldp x10, x11, [sp, #80]\n"
    "   ldp x12, x13, [sp, #96];  ldp x14, x15, [sp, #112]; ldp x17, x18, [sp, #128]\n"
    "   ldp x16, x30, [sp, #160];       .cfi_same_value x16\n"
    "   add sp, sp, #176;               .cfi_def_cfa_offset 16\n"
    "   ret\n"
    "   .cfi_endproc\n"
    ".size mt_entry_hooked_call, . - mt_entry_hooked_call\n"
    ".popsection\n");
// clang-format on
#endif
