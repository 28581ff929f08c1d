// interface MODEL LOADS MODELS: tests pudu.h on the model of chat_model.py, and on others in the folder MODELS.
#define _GNU_SOURCE
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pudu.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
// Checks the status of a call that was given `&error`, and some words of its message.
#define FAILS(call, status, words) CHECK((call) == PUDU_STATUS_##status && had(error, words))
#define HELLO "\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]"

static const char SHORT[] = "{" HELLO ", \"max_tokens\": 8, \"ignore_eos\": true}";
// With the context of `load`, this takes hours.
static const char ENDLESS[] = "{" HELLO ", \"ignore_eos\": true}";
static const char *model;
static const char *models;
static char *error;

static void check(bool holds, const char *condition, int line) {
    if (holds) return;
    fprintf(stderr, "interface.c:%d: not true: %s\n", line, condition);
    exit(1);
}

// Frees the text.
static bool had(char *text, const char *words) {
    bool found = text && strstr(text, words);
    if (!found) fprintf(stderr, "no '%s' in: %s\n", words, text ? text : "NULL");
    pudu_free(text);
    return found;
}

static pudu_engine load(void) {
    pudu_engine engine;
    const char *settings = "{\"context\": 200000, \"threads\": 2, \"sequences\": 2}";
    CHECK(pudu_load(model, settings, NULL, NULL, &engine, &error) == PUDU_STATUS_OK && !error);
    return engine;
}

typedef struct {
    pudu_engine engine;
    char text[256];
    float share;
    atomic_int chunks;
    pudu_status status;
} Listener;

static void on_progress(float share, void *user) {
    Listener *listener = user;
    CHECK(share >= listener->share);
    listener->share = share;
}

static bool on_chunk(const char *text, const char *chunk, void *user) {
    Listener *listener = user;
    CHECK(strstr(chunk, "\"choices\":[{") != NULL);
    strncat(listener->text, text, sizeof listener->text - strlen(listener->text) - 1);
    listener->chunks++;
    return true;
}

static Listener short_answer(pudu_engine engine) {
    Listener heard = {0};
    CHECK(pudu_chat(engine, SHORT, on_chunk, on_progress, &heard, NULL, NULL) == PUDU_STATUS_OK);
    CHECK(heard.share == 1 && heard.text[0]);
    return heard;
}

static int entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

// A thread that has been joined stays listed for a moment.
static void await_threads(int most) {
    while (entries("/proc/self/task") > most) usleep(1000);
}

static size_t mapped_bytes(void) {
    FILE *status = fopen("/proc/self/statm", "r");
    size_t pages = 0;
    CHECK(status && fscanf(status, "%zu", &pages) == 1);
    fclose(status);
    return pages * (size_t)getpagesize();
}

static void text_survives_and_is_counted(void) {
    pudu_engine engine = load();
    Listener heard = {0};
    char *json;
    size_t count;
    const char *request = "{\"prompt\": \"🦌\", \"grammar\": \"root ::= \\\"pudú 🦌\\\"\"}";
    CHECK(pudu_complete(engine, request, on_chunk, NULL, &heard, &json, NULL) == PUDU_STATUS_OK);
    CHECK(!strcmp(heard.text, "pudú 🦌") && strstr(json, "\"text\":\"pudú 🦌\"") && had(json, "\"prompt_tokens\":4,"));
    CHECK(pudu_count_tokens(engine, request, &count, NULL) == PUDU_STATUS_OK && count == 4);
    char counted[64];
    CHECK(pudu_count_tokens(engine, SHORT, &count, NULL) == PUDU_STATUS_OK);
    snprintf(counted, sizeof counted, "\"prompt_tokens\":%zu,\"completion_tokens\":8,", count);
    CHECK(pudu_chat(engine, SHORT, NULL, NULL, NULL, &json, NULL) == PUDU_STATUS_OK && had(json, counted));
    CHECK(pudu_placement(engine, &json, NULL) == PUDU_STATUS_OK);
    CHECK(strstr(json, "\"threads\":2,") && strstr(json, "on the CPU") && had(json, "was trained for 256 tokens"));
    pudu_close(engine);
}

static void a_descriptor_gives_the_same_model(void) {
    static char bytes[1 << 20];
    FILE *original = fopen(model, "r");
    FILE *bundle = tmpfile();
    CHECK(original && bundle);
    size_t length = fread(bytes + 4, 1, sizeof bytes - 4, original);
    // An asset is aligned to no more than 4 bytes, and has neighbours.
    CHECK(fwrite(bytes, 1, length + 100, bundle) == length + 100 && !fflush(bundle));
    pudu_engine engine;
    Listener heard = {0};
    FAILS(pudu_load_descriptor(-1, 0, -1, NULL, NULL, NULL, &engine, &error), IO, "descriptor");
    FAILS(pudu_load_descriptor(fileno(bundle), 0, -1, NULL, NULL, NULL, &engine, &error), INVALID_MODEL, "GGUF");
    FAILS(pudu_load_descriptor(fileno(bundle), -4, -1, NULL, NULL, NULL, &engine, &error), INVALID_SETTINGS, "offset");
    CHECK(!pudu_load_descriptor(fileno(bundle), 4, (int64_t)length, NULL, on_progress, &heard, &engine, NULL));
    CHECK(heard.share == 1 && lseek(fileno(bundle), 0, SEEK_CUR) == (off_t)length + 100);
    CHECK(!fclose(bundle) && !fclose(original));
    pudu_engine by_path = load();
    CHECK(!strcmp(short_answer(engine).text, short_answer(by_path).text));
    pudu_close(engine);
    pudu_close(by_path);
}

static void faults_have_a_code_and_a_message(void) {
    pudu_engine engine = 7;
    FAILS(pudu_load("missing.gguf", NULL, NULL, NULL, &engine, &error), IO, "missing.gguf");
    CHECK(engine == 0);
    FAILS(pudu_load(NULL, NULL, NULL, NULL, &engine, &error), INVALID_SETTINGS, "NULL");
    FAILS(pudu_load(model, NULL, NULL, NULL, NULL, &error), INVALID_SETTINGS, "NULL");
    FAILS(pudu_load(model, "{\"contxt\": 1}", NULL, NULL, &engine, &error), INVALID_SETTINGS, "contxt");
    FAILS(pudu_load(model, "{\"chat_template\": \"{%\"}", NULL, NULL, &engine, &error), TEMPLATE, "template");
    const char *no_driver = "{\"gpu_layers\": 1, \"opencl_library\": \"missing.so\"}";
    FAILS(pudu_load(model, no_driver, NULL, NULL, &engine, &error), DEVICE, "missing.so");
    CHECK(pudu_load(model, "{\"context\": 4}", NULL, NULL, &engine, NULL) == PUDU_STATUS_OK);
    char *response = "stale";
    FAILS(pudu_chat(engine, SHORT, NULL, NULL, NULL, &response, &error), PROMPT_TOO_LONG, "context of 4");
    CHECK(!response);
    FAILS(pudu_chat(engine, NULL, NULL, NULL, NULL, NULL, &error), INVALID_REQUEST, "NULL");
    FAILS(pudu_chat(engine, "{\"\xff\": 1}", NULL, NULL, NULL, NULL, &error), INVALID_REQUEST, "JSON");
    FAILS(pudu_complete(engine, SHORT, NULL, NULL, NULL, NULL, &error), INVALID_REQUEST, "messages");
    pudu_close(engine);
    pudu_close(engine);
    pudu_cancel(engine);
    pudu_release(engine);
    FAILS(pudu_chat(engine, SHORT, NULL, NULL, NULL, NULL, &error), CLOSED, "closed");
    FAILS(pudu_placement(0, NULL, &error), CLOSED, "closed");
}

// A file under MODELS. It lasts until the next call.
static const char *tiny(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", models, name);
    return path;
}

static void an_embedding_model_gives_vectors(int threads) {
    pudu_engine engine;
    char *before;
    char *after;
    size_t count;
    const char *request = "{\"input\": [\"a\", \"the ferry\"]}";
    CHECK(!pudu_load(tiny("embed/bert.gguf"), "{\"threads\": 2, \"context\": 4}", NULL, NULL, &engine, NULL));
    CHECK(!pudu_embed(engine, request, &before, NULL) && strstr(before, "\"index\":1,\"embedding\":["));
    CHECK(!pudu_count_tokens(engine, request, &count, NULL) && count == 4);
    pudu_release(engine);
    await_threads(threads);
    CHECK(!pudu_embed(engine, request, &after, NULL) && had(after, before) && had(before, "\"total_tokens\":7"));
    FAILS(pudu_embed(engine, "{\"input\": \"a a a\"}", NULL, &error), PROMPT_TOO_LONG, "context of 4");
    FAILS(pudu_chat(engine, SHORT, NULL, NULL, NULL, NULL, &error), INVALID_REQUEST, "embedding model");
    pudu_close(engine);
    FAILS(pudu_embed(engine, request, NULL, &error), CLOSED, "closed");
    engine = load();
    FAILS(pudu_embed(engine, request, NULL, &error), INVALID_REQUEST, "no embedding model");
    pudu_close(engine);
}

static void an_image_is_read_through_a_projector_in_an_open_file(void) {
    // One red pixel.
    const char *request = "{\"max_tokens\": 1, \"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"image_url\", "
        "\"image_url\": {\"url\": \"data:image/png;base64,"
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC\"}}]}]}";
    Listener heard = {0};
    char settings[64];
    FILE *projector = fopen(tiny("../vision/converted/mmproj-model.gguf"), "r");
    CHECK(projector);
    snprintf(settings, sizeof settings, "{\"projector_descriptor\": {\"fd\": %d}}", fileno(projector));
    FAILS(pudu_load(model, settings, NULL, NULL, &heard.engine, &error), INVALID_SETTINGS, "another model");
    CHECK(!pudu_load(tiny("../vision/converted/model.gguf"), settings, NULL, NULL, &heard.engine, NULL));
    CHECK(!fclose(projector));
    CHECK(!pudu_chat(heard.engine, request, NULL, on_progress, &heard, NULL, NULL) && heard.share == 1);
    pudu_close(heard.engine);
    heard.engine = load();
    FAILS(pudu_chat(heard.engine, request, NULL, NULL, NULL, NULL, &error), INVALID_REQUEST, "reads only text");
    pudu_close(heard.engine);
}

static void *answer_endlessly(void *user) {
    Listener *listener = user;
    listener->status = pudu_chat(listener->engine, ENDLESS, on_chunk, NULL, listener, NULL, NULL);
    return NULL;
}

static void another_thread_ends_an_answer(void (*end)(pudu_engine)) {
    Listener heard = {.engine = load()};
    Listener alone = short_answer(heard.engine);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, answer_endlessly, &heard));
    while (heard.chunks < 20) usleep(1000);
    pudu_release(heard.engine);
    CHECK(!strcmp(short_answer(heard.engine).text, alone.text));
    end(heard.engine);
    CHECK(!pthread_join(thread, NULL) && heard.status == PUDU_STATUS_CANCELLED);
    if (end == pudu_cancel) short_answer(heard.engine);
    pudu_close(heard.engine);
}

static bool decline(const char *text, const char *chunk, void *user) {
    return !on_chunk(text, chunk, user);
}

static bool ask_and_close(const char *text, const char *chunk, void *user) {
    const Listener *listener = user;
    short_answer(listener->engine);
    pudu_close(listener->engine);
    return on_chunk(text, chunk, user);
}

static void a_callback_ends_its_answer(void) {
    Listener heard = {.engine = load()};
    // Were the work to go on, two of these would leave no sequence for the last.
    for (int count = 1; count <= 2; count++) {
        FAILS(pudu_chat(heard.engine, ENDLESS, decline, NULL, &heard, NULL, &error), CANCELLED, "cancelled");
        CHECK(heard.chunks == count);
    }
    FAILS(pudu_chat(heard.engine, ENDLESS, ask_and_close, NULL, &heard, NULL, &error), CANCELLED, "cancelled");
    CHECK(heard.chunks == 3);
}

static void releasing_frees_threads_and_caches(int threads) {
    pudu_engine engine = load();
    char *response;
    Listener before = short_answer(engine);
    CHECK(entries("/proc/self/task") > threads + 1);
    pudu_release(engine);
    await_threads(threads + 1);
    CHECK(!pudu_chat(engine, SHORT, NULL, NULL, NULL, &response, NULL) && had(response, "\"cached_tokens\":0"));
    CHECK(!strcmp(short_answer(engine).text, before.text));
    pudu_close(engine);
}

static void load_and_close(int times, int threads) {
    for (int count = 0; count < times; count++) {
        pudu_engine engine = load();
        char *response;
        CHECK(!pudu_complete(engine, "{\"prompt\": \"a\", \"max_tokens\": 1}", NULL, NULL, NULL, &response, NULL));
        pudu_free(response);
        pudu_close(engine);
    }
    await_threads(threads);
}

static void nothing_leaks(int loads, int threads) {
    load_and_close(10, threads);
    int descriptors = entries("/proc/self/fd");
    size_t mapped = mapped_bytes();
    size_t heap = mallinfo2().uordblks;
    load_and_close(loads, threads);
    long heap_growth = (long)(mallinfo2().uordblks - heap);
    long mapped_growth = (long)(mapped_bytes() - mapped);
    printf("after %d loads: %+ld bytes on the heap, %+ld mapped\n", loads, heap_growth, mapped_growth);
    CHECK(entries("/proc/self/fd") == descriptors);
    // A thousand of the smallest block take 32,000 bytes, and a thousand mappings of the model 170 MB.
    CHECK(heap_growth < 8000 && mapped_growth < 100 << 20);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    model = argv[1];
    models = argv[3];
    // What would wait for ever fails instead.
    alarm(600);
    int threads = entries("/proc/self/task");
    CHECK(strspn(pudu_version(), "0123456789.") >= 5);
    releasing_frees_threads_and_caches(threads);
    text_survives_and_is_counted();
    a_descriptor_gives_the_same_model();
    faults_have_a_code_and_a_message();
    an_embedding_model_gives_vectors(threads);
    an_image_is_read_through_a_projector_in_an_open_file();
    another_thread_ends_an_answer(pudu_cancel);
    another_thread_ends_an_answer(pudu_close);
    a_callback_ends_its_answer();
    nothing_leaks(atoi(argv[2]), threads);
    return 0;
}
