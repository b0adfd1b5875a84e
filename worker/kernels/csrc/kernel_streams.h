/* This prefetches the weights of a matmul that is bound by memory.
 *
 * A core gets more bandwidth from several distant runs of addresses ("streams") than from one, if
 * it asks for them in turn, a line at a time. On Zen 3, four streams give about a fifth more. So a
 * kernel takes one block from each stream in turn, and prefetches for all streams in every turn:
 *
 *   stream 0   | block | ... | a b c d |      While the kernel multiplies the block of stream 0, it
 *   stream 1   | block | ... | a b c d |      prefetches the four pieces marked a. With the block
 *   stream 2   | block | ... | a b c d |      of stream 1 it prefetches those marked b, and so on.
 *   stream 3   | block | ... | a b c d |
 *
 * With fewer streams, each has several of a turn's pieces. The order changes no sum.
 */

/* An instruction set has several streams only where that has been measured to help. */
#if !defined(MAX_STREAMS)
#define MAX_STREAMS 1
#endif

enum { PREFETCH_BYTES = 4096 }; /* The prefetches are this far ahead, in all streams together. */

/* Prefetches the memory `distance` bytes past an address. It may lie outside any allocation. */
TW_INLINE void prefetch_ahead(const void *address, size_t distance) {
    prefetch((const void *)((uintptr_t)address + distance));
}

/* Prefetches a float that will be written. Another core may hold its line. A plain prefetch would
 * leave that core a copy, and the write would then have to wait until the copy is invalidated. */
TW_INLINE void prefetch_for_write(const float *base, size_t index) {
    const void *address = (const void *)((uintptr_t)base + index * sizeof(float));
#if defined(__GNUC__)
    __builtin_prefetch(address, 1);
#else
    prefetch(address);
#endif
}

/* A stream plan says where a task's streams lie, and what it prefetches in each one's turn. */
typedef struct {
    int count;
    int tiles_apart;
    size_t bytes_apart;
    size_t distances[MAX_STREAMS][MAX_STREAMS]; /* These lead from a turn's block to its pieces. */
} stream_plan;

/* Prefetches the start of each stream. No turn does so, and the task before may lie elsewhere. */
TW_NOINLINE void prefetch_starts(const uint8_t *first, int num_streams, size_t bytes_apart) {
    for (int offset = 0; offset < PREFETCH_BYTES / num_streams; offset += TW_LINE) {
        for (int stream = 0; stream < num_streams; stream++) {
            prefetch_ahead(first, stream * bytes_apart + offset);
        }
    }
}

/* Prefetches the starts of a task's streams, and returns their plan. The task reads at most
 * `turn_bytes` from a stream at a time. */
TW_INLINE stream_plan start_streams(const tw_matmul_task *task, const int turn_bytes) {
    stream_plan plan = {.count = MAX_STREAMS == 1 ? 1 : task->num_streams};
    plan.tiles_apart = tw_tiles_per_stream(task->matrix, plan.count);
    plan.bytes_apart = plan.tiles_apart * tw_tile_bytes(task->matrix);
    prefetch_starts(tw_tile_data(task->matrix, task->first_tile), plan.count, plan.bytes_apart);

    const int piece_bytes = TW_CEIL_DIV(turn_bytes, MAX_STREAMS);
    for (int turn = 0; turn < plan.count; turn++) {
        for (int piece = 0; piece < MAX_STREAMS; piece++) {
            const int stream = piece % plan.count;
            const int piece_in_stream = (turn * MAX_STREAMS + piece) / plan.count;
            plan.distances[turn][piece] = (stream - turn) * plan.bytes_apart +
                                          PREFETCH_BYTES / plan.count +
                                          piece_in_stream * piece_bytes;
        }
    }
    return plan;
}

/* Issues step `step` of the `num_steps` over which a turn's prefetches are spread. */
TW_INLINE void prefetch_for_turn(const size_t *distances, const uint8_t *block,
                                 const int turn_bytes, const int step, const int num_steps) {
    const int num_lines = MAX_STREAMS * TW_CEIL_DIV(turn_bytes, MAX_STREAMS * TW_LINE);
    const int end_line = (step + 1) * num_lines / num_steps;
    TW_UNROLL
    for (int line = step * num_lines / num_steps; line < end_line; line++) {
        prefetch_ahead(block, distances[line % MAX_STREAMS] + line / MAX_STREAMS * TW_LINE);
    }
}
