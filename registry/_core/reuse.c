#include "reuse.h"

static uint64_t hash(uint64_t a, uint64_t b)
{
    return (a * 0x9e3779b97f4a7c15ull + b) * 0xd6e8feb86659fd93ull >> 32;
}

static void add_at(rg_reuse *reuse, uint32_t place, int change)
{
    for (; place <= RG_EVICTED; place += place & -place)
        reuse->sums[place] += (uint32_t)change;
}

static uint64_t live_up_to(const rg_reuse *reuse, uint32_t place)
{
    uint64_t sum = 0;
    for (; place; place -= place & -place)
        sum += reuse->sums[place];
    return sum;
}

/* Returns the link in a hash chain that holds this range's position in the ring. If the range is
 * absent, returns the chain's last link, which holds 0. */
static uint32_t *find(rg_reuse *reuse, uint64_t address, uint64_t nbytes)
{
    uint32_t *link = &reuse->by_hash[hash(address, nbytes) % RG_EVICTED];
    while (*link && (reuse->ring[*link].address != address || reuse->ring[*link].nbytes != nbytes))
        link = &reuse->ring[*link].same_hash;
    return link;
}

static void drop(rg_reuse *reuse, uint32_t *link)
{
    uint32_t place = *link;
    if (!place)
        return;
    *link = reuse->ring[place].same_hash;
    add_at(reuse, place, -1);
    reuse->live--;
    reuse->live_bytes -= reuse->ring[place].nbytes;
    reuse->ring[place].nbytes = 0;
}

void rg_reuse_evicted(rg_reuse *reuse, uint64_t address, uint64_t nbytes)
{
    uint32_t place = (uint32_t)(reuse->evictions++ % RG_EVICTED) + 1;
    if (reuse->ring[place].nbytes)
        drop(reuse, find(reuse, reuse->ring[place].address, reuse->ring[place].nbytes));
    drop(reuse, find(reuse, address, nbytes));
    reuse->ring[place].address = address;
    reuse->ring[place].nbytes = nbytes;
    reuse->ring[place].same_hash = 0;
    *find(reuse, address, nbytes) = place;
    add_at(reuse, place, 1);
    reuse->live++;
    reuse->live_bytes += nbytes;
}

/* Rounds up to one of 16 steps between consecutive powers of two. */
static uint64_t rounded_up(uint64_t number)
{
    uint64_t step = number < 32 ? 1 : 1ull << (59 - __builtin_clzll(number));
    return (number + step - 1) / step * step;
}

static void count(rg_reuse *reuse, uint64_t regions, uint64_t bytes)
{
    for (uint64_t at = hash(regions, bytes);; at++) {
        rg_reuse_row *row = &reuse->rows[at % (2 * RG_REUSE_ROWS)];
        if (!row->count && reuse->row_count == RG_REUSE_ROWS)
            return;
        if (!row->count || (row->regions == regions && row->bytes == bytes)) {
            reuse->row_count += !row->count;
            *row = (rg_reuse_row){regions, bytes, row->count + 1};
            return;
        }
    }
}

bool rg_reuse_registered(rg_reuse *reuse, uint64_t address, uint64_t nbytes, uint64_t regions,
                         uint64_t bytes)
{
    uint32_t *link = reuse->live ? find(reuse, address, nbytes) : 0;
    if (!link || !*link)
        return false;
    uint32_t newest = (uint32_t)((reuse->evictions - 1) % RG_EVICTED) + 1;
    uint64_t later = live_up_to(reuse, newest) - live_up_to(reuse, *link);
    if (newest < *link) /* the ring has wrapped between this range and the newest */
        later += reuse->live;
    count(reuse, rounded_up(regions + later),
          rounded_up(bytes + later * (reuse->live_bytes / reuse->live)));
    drop(reuse, link);
    return true;
}
