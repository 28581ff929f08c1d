/* A qemu plugin that prints how many instructions a single-threaded guest executed.
 * Debian ships no header for plugins, so the few calls are declared here, as of API version 1 (qemu 7.2). */
#include <stdint.h>
#include <stdio.h>

struct block;
enum { ADD_U64 };
size_t qemu_plugin_tb_n_insns(const struct block *);
void qemu_plugin_register_vcpu_tb_exec_inline(struct block *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, struct block *));
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *);

int qemu_plugin_version = 1;
static uint64_t executed;

static void on_translation(uint64_t id, struct block *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, ADD_U64, &executed, qemu_plugin_tb_n_insns(block));
}

static void on_end(uint64_t id, void *unused) { fprintf(stderr, "%llu\n", (unsigned long long)executed); }

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_atexit_cb(id, on_end, NULL);
    return 0;
}
