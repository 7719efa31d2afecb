/* Rows that stand for a dense gradient that is zero elsewhere. That gradient is never stored: each
 * run gets a small buffer of zeros, with the rows that fall in it written in. */
#include <string.h>

#include "gradients/rows.h"
#include "integers.h"

typedef struct {
    const fo_rows *rows;
    const fo_walker *walker;
    ptrdiff_t slice_length;
    char *buffer;
    ptrdiff_t cleared;  /* the length of the buffer that is known to be zero */
    ptrdiff_t position; /* where the last slice ended */
    ptrdiff_t next;     /* the first merged row that ends after that */
} relay;

/* Elements of the buffer. */
typedef struct {
    ptrdiff_t begin, end;
} span;

/* Writes the merged rows that fall in the next `length` elements, and returns where they lie. */
static span write_rows(relay *r, ptrdiff_t length)
{
    const fo_rows *rows = r->rows;
    const ptrdiff_t width = rows->width, size = fo_format_size(rows->format);
    span written = {length, 0};
    for (; r->next < rows->count; r->next++) {
        const ptrdiff_t start = rows->ids[r->next] * width - r->position;
        if (start >= length)
            break;
        const ptrdiff_t begin = larger(start, 0), end = smaller(start + width, length);
        char *const out = r->buffer + begin * size;
        const char *const values =
            fo_read_rows(rows, (fo_row_block){r->next, 1, begin - start, end - begin}, out);
        if (values != out)
            memcpy(out, values, (end - begin) * size);
        written = (span){smaller(written.begin, begin), end};
        if (start + width > length)
            break;
    }
    r->position += length;
    return written;
}

static void relay_run(void *context, const fo_run *run)
{
    relay *r = context;
    const ptrdiff_t size = fo_format_size(r->rows->format);
    if (run->position != r->position) {
        r->position = run->position;
        r->next = fo_first_row_from(r->rows, run->position / r->rows->width);
    }
    FO_FOR_EACH_SLICE (slice, run, r->slice_length) {
        if (r->cleared < slice.length)
            memset(r->buffer, 0, (r->cleared = slice.length) * size);
        const span written = write_rows(r, slice.length);
        slice.data[FO_GRADIENT] = r->buffer;
        slice.formats[FO_GRADIENT] = r->rows->format;
        slice.continues = run->length > r->slice_length;
        r->walker->visit(r->walker->context, &slice);
        if (written.end)
            memset(r->buffer + written.begin * size, 0, (written.end - written.begin) * size);
    }
}

void fo_walk_dense_rows(const fo_source *source, const fo_view *view, const fo_walker *walker,
                        ptrdiff_t begin, ptrdiff_t end)
{
    const fo_rows *rows = source->data;
    const fo_view others = fo_select_operands(view, ~(1u << FO_GRADIENT));
    const bool cuts_at_rows = source->needs_whole_rows && rows->width <= FO_ROW_BUFFER_LENGTH / 2;
    relay r = {.rows = rows,
               .walker = walker,
               .slice_length =
                   FO_ROW_BUFFER_LENGTH - (cuts_at_rows ? FO_ROW_BUFFER_LENGTH % rows->width : 0),
               .buffer = fo_row_buffer(walker)};
    fo_walker inner = *walker;
    inner.visit = relay_run;
    inner.context = &r;
    inner.in_c_order |= !fo_is_flat(&others); /* Only then do the runs have positions. */
    fo_walk(&inner, &others, begin, end);
}
