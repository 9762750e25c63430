/* A circular, doubly linked list whose links are embedded in its items. A link that is in no list
 * points to itself, as does the head of an empty list. */
#ifndef RG_LIST_H
#define RG_LIST_H

#include <stdbool.h>

typedef struct rg_link {
    struct rg_link *previous, *next;
} rg_link;

static inline void rg_list_init(rg_link *link) { link->previous = link->next = link; }
static inline bool rg_is_alone(const rg_link *link) { return link->next == link; }

static inline void rg_list_remove(rg_link *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    rg_list_init(link);
}

/* Removes the link from its current list, if any, and appends it to the list at `head`. */
static inline void rg_list_move(rg_link *head, rg_link *link)
{
    rg_list_remove(link);
    *link = (rg_link){head->previous, head};
    head->previous = link->previous->next = link;
}

#define RG_EACH_LINK(link, head) \
    for (rg_link *link = (head)->next; link != (head); link = link->next)

#endif
