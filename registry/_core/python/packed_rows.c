/* Packs a batch's addresses and lengths compactly, for a message. Rows.table in
 * registrars/_nixl/messages.py reads them.
 *
 * Each column is stored as differences from the first row. The differences are divided by the
 * largest power of two that divides them all (the "unit"), and stored as the narrowest signed
 * integers that fit. So the addresses of equal blocks in one pool typically take two bytes each,
 * and a column of equal numbers takes none. After the columns come a `form` for each column, and
 * the row count. */
#include "batch_type.h"

typedef struct {
    uint64_t first;
    uint64_t shift; /* the unit's logarithm */
    uint64_t width; /* bytes for each row: 0, 2, 4 or 8 */
} form;

/* `ones` is the OR of all differences, so its lowest set bit is the unit.
 *
 * `edges` is the OR of `d ^ (d << 1)` for each difference d. That expression clears the leading
 * copies of d's sign bit, so the highest set bit of `edges` tells how many bits the differences
 * need as signed numbers. */
static form form_for(uint64_t first, uint64_t ones, uint64_t edges)
{
    if (!ones)
        return (form){first, 0, 0};
    int shift = __builtin_ctzll(ones), bits = 64 - __builtin_clzll(edges) - shift;
    return (form){first, (uint64_t)shift, bits <= 16 ? 2 : bits <= 32 ? 4 : 8};
}

/* Returns the end of the column. Each row is written with an eight-byte store, even if its width is
 * only two, so `out` must have six spare bytes after that end. */
mt_inline char *write_column(char *out, const memtype_range *rows, size_t count, bool lengths,
                             form form)
{
    if (!form.width)
        return out;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++, out += form.width) {
        uint64_t value = lengths ? rows[i].nbytes : rows[i].address;
        int64_t steps = (int64_t)(value - form.first) >> form.shift;
        memcpy(out, &steps, sizeof steps);
    }
    return out;
}

PyObject *rg_pack_rows(const memtype_range *rows, size_t count)
{
    rg_two_words first = {0}, ones = {0}, edges = {0}, row;
    if (count)
        memcpy(&first, rows, sizeof first);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        memcpy(&row, &rows[i], sizeof row);
        row -= first;
        ones |= row;
        edges |= row ^ (row + row);
    }
    struct {
        form addresses, lengths;
        uint64_t count;
    } end = {form_for(first[0], ones[0], edges[0]), form_for(first[1], ones[1], edges[1]), count};
    size_t size = count * (end.addresses.width + end.lengths.width) + sizeof end;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (bytes) {
        char *out = write_column(PyBytes_AsString(bytes), rows, count, false, end.addresses);
        memcpy(write_column(out, rows, count, true, end.lengths), &end, sizeof end);
    }
    return bytes;
}
