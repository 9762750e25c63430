/* Installing the hooks (hooks.h). Everything here is safe on any thread and needs no GIL. */
#ifndef MT_HOOK_INSTALL_H
#define MT_HOOK_INSTALL_H

/* Returns why this process cannot be hooked, or NULL if no obstacle is known. The call has no side
 * effects. */
const char *mt_hooks_objection(void);

typedef enum {
    MT_INSTALL_DONE,
    MT_INSTALL_LATER,    /* libc's code has just changed, or a fork or an install is under way */
    MT_INSTALL_WRITABLE, /* like LATER, but may be permanent: another library left code writable */
    MT_INSTALL_REFUSED,
} mt_install_result;

#define MT_REASON_SIZE 200

/* Patches the sites that are not yet patched, and tests the hooks. It does nothing if the hooks
 * already work (see mt_hooks_deaf). On a refusal it fills in `reason`. */
mt_install_result mt_hooks_install(char reason[MT_REASON_SIZE]);

/* How many sites have been patched so far. */
unsigned mt_hooks_sites(void);

#endif
