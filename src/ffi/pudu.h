// pudu's C interface. cbindgen makes this file from src/ffi; docs/apps.md has an example.
//
// - Strings are UTF-8 and end in a NUL. Those that you pass are read only during the call.
// - A function that returns a status sets all its outputs. On failure they are 0 or NULL, and `error` has a message.
//   Give each string that you get through an output to pudu_free.
// - Any callback or output may be NULL, but for the engine of a load.
// - Any thread may call any function at any time, also from within a callback, and with an engine that is closed.
// - Callbacks run on the thread of the call that got them, before it returns. They may not throw or longjmp.

#ifndef PUDU_H
#define PUDU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call went. A later version may add codes, and changes none.
typedef enum {
    PUDU_STATUS_OK = 0,
    // Anything without a code of its own, such as a bug in pudu.
    PUDU_STATUS_FAILED = 1,
    // A file could not be read or written.
    PUDU_STATUS_IO = 2,
    // The file is no model, is damaged, or needs what pudu lacks.
    PUDU_STATUS_INVALID_MODEL = 3,
    // The model's file changed while it was in use. Load it again.
    PUDU_STATUS_MODEL_CHANGED = 4,
    // The settings are faulty, or contradict the model.
    PUDU_STATUS_INVALID_SETTINGS = 5,
    // The request is faulty.
    PUDU_STATUS_INVALID_REQUEST = 6,
    // The prompt does not fit in the context.
    PUDU_STATUS_PROMPT_TOO_LONG = 7,
    // The chat template is missing or faulty, or it refused the messages.
    PUDU_STATUS_TEMPLATE = 8,
    // An answer could not be made to follow its schema or grammar.
    PUDU_STATUS_CONSTRAINT = 9,
    // The model or the answer does not fit in memory.
    PUDU_STATUS_OUT_OF_MEMORY = 10,
    // The GPU is missing, or failed.
    PUDU_STATUS_DEVICE = 11,
    // The answer was cancelled, or its engine closed meanwhile.
    PUDU_STATUS_CANCELLED = 12,
    // The engine has been closed, or never was one.
    PUDU_STATUS_CLOSED = 13,
} pudu_status;

// Gets a share that rises to 1.
typedef void (*pudu_on_progress)(float share, void *user);

// A loaded model. 0 is none.
typedef uint64_t pudu_engine;

// Gets each of the server's chunks, and as `text` what that adds to the answer: whole characters, or "" for a thought
// or a tool call. Both last until it returns. Returning false cancels the answer.
typedef bool (*pudu_on_chunk)(const char *text, const char *chunk, void *user);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Such as "0.2.0". It is not to be freed.
const char *pudu_version(void);

// Loads a GGUF file, or the first part of a split one. `settings` is a JSON object, or NULL.
pudu_status pudu_load(const char *path,
                      const char *settings,
                      pudu_on_progress on_progress,
                      void *user,
                      pudu_engine *engine,
                      char **error);

// Loads a stretch of an open file, such as an uncompressed asset. A negative `length` takes the rest of the file.
// `fd` stays the caller's, keeps its position, and may be closed once this returns.
pudu_status pudu_load_descriptor(int fd,
                                 int64_t offset,
                                 int64_t length,
                                 const char *settings,
                                 pudu_on_progress on_progress,
                                 void *user,
                                 pudu_engine *engine,
                                 char **error);

// Answers a request of /v1/chat/completions, and returns when the answer is over. `on_progress` hears how much of the
// prompt has been read. `response` gets the object of a request that does not stream, with the token counts.
pudu_status pudu_chat(pudu_engine engine,
                      const char *request,
                      pudu_on_chunk on_chunk,
                      pudu_on_progress on_progress,
                      void *user,
                      char **response,
                      char **error);

// As pudu_chat, for a request of /v1/completions.
pudu_status pudu_complete(pudu_engine engine,
                          const char *request,
                          pudu_on_chunk on_chunk,
                          pudu_on_progress on_progress,
                          void *user,
                          char **response,
                          char **error);

// Answers a request of /v1/embeddings, with an embedding model or one that was loaded with a "pooling".
pudu_status pudu_embed(pudu_engine engine, const char *request, char **response, char **error);

// The tokens in the prompt of a request of any form, whether or not they fit. Of several, the longest counts.
pudu_status pudu_count_tokens(pudu_engine engine, const char *request, size_t *count, char **error);

// Where the model runs, as a JSON object. Its "summary" is one line for people, and its "notes" say what loading did
// otherwise than asked.
pudu_status pudu_placement(pudu_engine engine, char **placement, char **error);

// Cancels the answers that are running or waiting. Later ones are not affected. It does not wait.
void pudu_cancel(pudu_engine engine);

// Gives back the caches, the threads that compute and the GPU's copy of the weights, once the pass under way is over.
// It does not wait. The engine goes on later, at the cost of making them anew.
void pudu_release(pudu_engine engine);

// Cancels the answers, waits for the pass under way, and frees the model. Closing it again does nothing.
void pudu_close(pudu_engine engine);

// Frees a response, a placement or an error. NULL does nothing.
void pudu_free(char *text);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PUDU_H */
