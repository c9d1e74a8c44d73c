/* Runs a model that was exported as "model": driver WEIGHTS THREADS INPUT_COUNT BYTES...
 *
 * The sizes are those of the inputs and then of the outputs. For each byte on standard input, it reads the inputs that
 * follow and runs. It writes a zero byte and the outputs, or a one and the message with its closing zero.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct model_model model_model;
model_model *model_open(const char *, int);
int model_run(model_model *, const void *const *, void *const *);
const char *model_error(const model_model *);
void model_close(model_model *);

/* A forbidden page follows, so the tensor is aligned no better than its size, and a step past its end is fatal. */
static void *allocate(size_t size) {
    if (getenv("SLACK"))
        size += atol(getenv("SLACK"));
    size_t page = getpagesize(), usable = (size + page - 1) / page * page;
    char *start = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + usable, page, PROT_NONE);
    return start + usable - size;
}

static char **argv;

static int drive(int argc) {
    model_model *model = model_open(argv[1], atoi(argv[2]));
    if (!model) {
        fputs(model_error(NULL), stderr);
        return 3;
    }
    int input_count = atoi(argv[3]), count = argc - 4;
    void *tensors[count + 1];
    size_t sizes[count + 1];
    for (int i = 0; i < count; i++)
        tensors[i] = allocate(sizes[i] = atol(argv[4 + i]));
    while (getchar() != EOF) {
        for (int i = 0; i < input_count; i++)
            if (fread(tensors[i], 1, sizes[i], stdin) != sizes[i])
                return 4;
        if (model_run(model, (const void *const *)tensors, tensors + input_count)) {
            printf("\1%s%c", model_error(model), 0);
            continue;
        }
        putchar(0);
        for (int i = input_count; i < count; i++)
            fwrite(tensors[i], 1, sizes[i], stdout);
    }
    model_close(model);
    return 0;
}

static void *start(void *argc) { exit(drive(*(int *)argc)); }

/* Everything runs on musl's default stack. */
int main(int argc, char **arguments) {
    pthread_attr_t attributes;
    pthread_t thread;
    argv = arguments;
    pthread_attr_init(&attributes);
    if (pthread_attr_setstacksize(&attributes, 128 << 10) || pthread_create(&thread, &attributes, start, &argc))
        return 5;
    pthread_join(thread, NULL);
}
