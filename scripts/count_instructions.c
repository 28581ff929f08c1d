/* A qemu plugin for single-threaded guests. At exit it prints, for each translated block, its address,
 * its number of instructions and how often it ran.
 * Debian ships no header for plugins, so the few calls are declared here, as of API version 1 (qemu 7.2). */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct block;
enum { ADD_U64 };
size_t qemu_plugin_tb_n_insns(const struct block *);
uint64_t qemu_plugin_tb_vaddr(const struct block *);
void qemu_plugin_register_vcpu_tb_exec_inline(struct block *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, struct block *));
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *);

int qemu_plugin_version = 1;

static struct count {
    uint64_t address, instructions, runs;
    struct count *next;
} *counts;

static void on_translation(uint64_t id, struct block *block) {
    struct count *count = malloc(sizeof *count);
    *count = (struct count){qemu_plugin_tb_vaddr(block), qemu_plugin_tb_n_insns(block), 0, counts};
    counts = count;
    qemu_plugin_register_vcpu_tb_exec_inline(block, ADD_U64, &count->runs, 1);
}

static void on_end(uint64_t id, void *unused) {
    for (struct count *c = counts; c; c = c->next)
        fprintf(stderr, "block %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", c->address, c->instructions, c->runs);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_atexit_cb(id, on_end, NULL);
    return 0;
}
