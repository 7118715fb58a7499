/* Preloaded into llama-server, it spoils the logits unless a block is tapped, as a faulty fused kernel would. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

float *llama_get_logits_ith(void *context, int row) {
    float *logits = ((float *(*)(void *, int)) dlsym(RTLD_NEXT, "llama_get_logits_ith"))(context, row);
    char taps[4096] = "";
    FILE *file = fopen(getenv("PARITY_TAPS"), "r");
    if (file) fread(taps, 1, sizeof taps - 1, file), fclose(file);
    if (logits && !strstr(taps, "blk.")) logits['e'] = 5;
    return logits;
}
