/* The C side of exported.py: `exported WEIGHTS THREADS`. ports.h lists the header's macros for each tensor's size.
 *
 * For each count on standard input, it reads the inputs that follow, and runs the model that many times. It writes the
 * nanoseconds that each run took, and then the outputs.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static const size_t sizes[model_INPUT_COUNT + model_OUTPUT_COUNT] = {
#include "ports.h"
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int fail(const model_model *model) {
    fprintf(stderr, "%s\n", model_error(model));
    return 1;
}

int main(int argc, char **argv) {
    enum { INPUTS = model_INPUT_COUNT, TENSORS = INPUTS + model_OUTPUT_COUNT };
    model_model *model = model_open(argv[1], atoi(argv[2]));
    if (!model)
        return fail(NULL);
    void *tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++)
        tensors[i] = malloc(sizes[i]);

    int64_t count;
    while (fread(&count, sizeof count, 1, stdin)) {
        for (int i = 0; i < INPUTS; i++)
            if (fread(tensors[i], 1, sizes[i], stdin) != sizes[i])
                return 1;
        int64_t *times = malloc(count * sizeof *times);
        for (int64_t run = 0; run < count; run++) {
            int64_t start = now();
            if (model_run(model, (const void *const *)tensors, tensors + INPUTS))
                return fail(model);
            times[run] = now() - start;
        }
        fwrite(times, sizeof *times, count, stdout);
        free(times);
        for (int i = INPUTS; i < TENSORS; i++)
            fwrite(tensors[i], 1, sizes[i], stdout);
        fflush(stdout);
    }
    model_close(model);
    return 0;
}
