/* Uses the models "counter" and "squarer" in one program, as C or as C++. */
#include <assert.h>
#include <dirent.h>
#include <float.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "counter.h"
#include "counter.h"
#include "squarer.h"

enum { SIZE = squarer_INPUT_0_BYTES / sizeof(float) };

static int count(counter_model *model, int step) {
    int total = -1;
    const void *inputs[counter_INPUT_COUNT] = {&step};
    void *outputs[counter_OUTPUT_COUNT] = {&total};
    assert(counter_run(model, inputs, outputs) == 0 && !*counter_error(model));
    return total;
}

static void *square(void *model) {
    static __thread float x[SIZE], y[SIZE];
    const void *inputs[] = {x};
    void *outputs[] = {y};
    for (int i = 0; i < SIZE; i++)
        x[i] = i % 100, y[i] = -1;
    assert(squarer_run((squarer_model *)model, inputs, outputs) == 0);
    for (int i = 0; i < SIZE; i++)
        assert(y[i] == x[i] * x[i]);
    return NULL;
}

static void *fail_to_open(void *unused) {
    assert(!*counter_error(NULL));
    assert(!counter_open("elsewhere", 1) && strstr(counter_error(NULL), "'elsewhere'"));
    return unused;
}

static int entries(const char *path) {
    int found = -2;
    DIR *folder = opendir(path);
    while (readdir(folder))
        found++;
    closedir(folder);
    return found;
}

static void handles_have_their_own_state(void) {
    counter_model *first = counter_open("counter.weights", 1), *second = counter_open("counter.weights", 0);
    assert(count(first, 1) == 101 && count(second, 5) == 105 && count(first, 1) == 102);
    counter_close(first);
    assert(count(second, 5) == 110);
    counter_close(second);
}

static void each_thread_and_model_has_its_own_failed_open(void) {
    int files = entries("/proc/self/fd");
    assert(!counter_open(NULL, 1) && strstr(counter_error(NULL), "NULL"));
    assert(!counter_open("squarer.weights", 1) && !*squarer_error(NULL));
    pthread_t thread;
    pthread_create(&thread, NULL, fail_to_open, NULL);
    pthread_join(thread, NULL);
    assert(strstr(counter_error(NULL), "'squarer.weights' does not match"));
    assert(entries("/proc/self/fd") == files);
}

static void null_pointers_are_refused(void) {
    counter_model *model = counter_open("counter.weights", 1);
    int value = 1;
    void *some[] = {&value}, *none[] = {NULL};
    assert(counter_run(NULL, (const void *const *)some, some));
    assert(counter_run(model, NULL, some) && strstr(counter_error(model), "the array of inputs is NULL"));
    assert(counter_run(model, (const void *const *)some, none) && strstr(counter_error(model), "output 0"));
    assert(count(model, 1) == 101);
    counter_close(model);
    counter_close(NULL);
}

static void threads_come_and_go(void) {
    int before = entries("/proc/self/task");
    squarer_model *model = squarer_open("squarer.weights", 3), *other = squarer_open("squarer.weights", 1);
    square(model);
    assert(entries("/proc/self/task") >= before + 2);

    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, square, i % 2 ? model : other);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);

    int status;
    if (!fork()) {
        square(model);
        squarer_close(model);
        _exit(0);
    }
    assert(wait(&status) > 0 && status == 0);
    squarer_close(model);
    squarer_close(other);
    while (entries("/proc/self/task") > 1) /* A thread is still listed for a moment after it was joined. */
        usleep(1000);
}

int main(void) {
    threads_come_and_go();
    handles_have_their_own_state();
    each_thread_and_model_has_its_own_failed_open();
    null_pointers_are_refused();
    volatile float tiny = FLT_MIN;
    assert(tiny / 4 > 0); /* The caller's floating-point mode is back. */
    return 0;
}
