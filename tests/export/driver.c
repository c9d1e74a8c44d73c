/* Runs a model that was exported as "model": driver WEIGHTS THREADS INPUT_COUNT BYTES...
 *
 * The sizes are those of the inputs and then of the outputs. For each byte on standard input, it reads the inputs that
 * follow and runs. It writes a zero byte and the outputs, or a one and the message with its closing zero.
 */
#include <stdio.h>
#include <stdlib.h>

typedef struct model_model model_model;
model_model *model_open(const char *, int);
int model_run(model_model *, const void *const *, void *const *);
const char *model_error(const model_model *);
void model_close(model_model *);

int main(int argc, char **argv) {
    model_model *model = model_open(argv[1], atoi(argv[2]));
    if (!model) {
        fputs(model_error(NULL), stderr);
        return 3;
    }
    int input_count = atoi(argv[3]), count = argc - 4;
    void *tensors[count + 1];
    size_t sizes[count + 1];
    for (int i = 0; i < count; i++)
        tensors[i] = malloc(sizes[i] = atol(argv[4 + i]));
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
    for (int i = 0; i < count; i++)
        free(tensors[i]);
    return 0;
}
