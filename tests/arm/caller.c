/* Calls the functions of libraries that were built for 64-bit Arm. It runs under qemu-user.
 *
 * Its argument is the descriptor of a file that holds the arrays. Each line of its input asks for one call:
 *     count function library
 * and `count` arguments follow, each as `i number`, `d number` or `a offset rows columns`.
 * It prints the result, which is text for the function `compiler`. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_WORDS = 40, MAX_DOUBLES = 8 };

/* On Arm, doubles go in registers of their own, and a struct of three words is passed as a pointer
 * to it. So this one type can call every kernel. */
typedef int64_t (*Function)(double, double, double, double, double, double, double, double, ...);

#define EIGHT(x, k) x[k], x[k + 1], x[k + 2], x[k + 3], x[k + 4], x[k + 5], x[k + 6], x[k + 7]

int main(int argc, char **argv)
{
    const int file = atoi(argv[1]);
    char *memory = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char path[4096], name[256], kind;
    long count;
    while (scanf("%ld %255s %4095[^\n]", &count, name, path) == 3) {
        int64_t words[MAX_WORDS] = {0}, arrays[MAX_WORDS][3];
        double doubles[MAX_DOUBLES] = {0};
        for (int k = 0, n_words = 0, n_doubles = 0; k < count; k++) {
            int64_t *array = arrays[n_words];
            if (n_words == MAX_WORDS || n_doubles == MAX_DOUBLES || scanf(" %c", &kind) != 1)
                return 1;
            if (kind == 'd' && scanf("%la", doubles + n_doubles++) == 1)
                continue;
            if (kind == 'i' && scanf("%ld", words + n_words++) == 1)
                continue;
            if (scanf("%ld %ld %ld", array, array + 1, array + 2) != 3)
                return 1;
            array[0] += (int64_t)memory, words[n_words++] = (int64_t)array;
        }
        void *library = dlopen(path, RTLD_NOW);
        const Function function = library ? (Function)dlsym(library, name) : NULL;
        if (!function)
            return fputs(dlerror(), stderr), 1;
        const int64_t result = function(EIGHT(doubles, 0), EIGHT(words, 0), EIGHT(words, 8),
                                        EIGHT(words, 16), EIGHT(words, 24), EIGHT(words, 32));
        if (strcmp(name, "compiler"))
            printf("%d\n", (int)result);
        else
            puts((const char *)result);
        fflush(stdout);
    }
    return 0;
}
