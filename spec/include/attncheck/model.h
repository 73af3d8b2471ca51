/* The interfaces for the two test targets that are not kernels: a function that builds masks, and a
 * whole model. A plugin sets `mask_builder` or `model` in its attncheck_backend, in place of `run`.
 * C99. docs/masks-and-models.md says what is checked.
 *
 * The word in brackets is the one that the backend lists in `takes`. Results are views of the
 * backend's own memory, which must stay valid until its next call. A tensor of rank r fills the
 * last r axes of attncheck_tensor. */
#ifndef ATTNCHECK_MODEL_H
#define ATTNCHECK_MODEL_H

#include "attncheck/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A batch of token sequences. Both tensors are contiguous [batch, length]. */
typedef struct attncheck_tokens {
  attncheck_tensor ids;  /* ATTNCHECK_I32 */
  attncheck_tensor real; /* ATTNCHECK_BOOL; false marks a pad. */
} attncheck_tokens;

typedef struct attncheck_mask_call {
  uint32_t size;
  uint32_t dtype; /* [dtype] Of the scores that an additive mask is for. */
  /* The new tokens; beside a source, the target. A builder identifies pads from their [ids], from
   * [lengths], which counts the real tokens and cannot express left pads, or from `keys`. */
  attncheck_tokens tokens;
  attncheck_tokens source; /* [source] */
  attncheck_tensor keys;   /* [key_mask] ATTNCHECK_BOOL [batch, past + length]; false is a pad. */
  int64_t pad_id;          /* [pad_id] Otherwise it is the builder's own. */
  int64_t past;            /* [past] The number of tokens before the new ones. */
  int64_t window;          /* [window] Maximum distance to a visible key; -1 for no limit. */
  int64_t prefix;          /* [prefix] The number of tokens visible to every query. */
} attncheck_mask_call;

enum { ATTNCHECK_MOST_MASKS = 8 };

/* Booleans of either polarity, zeros and ones, or numbers to add to the scores. */
typedef struct attncheck_masks {
  uint32_t size;
  int32_t count;
  attncheck_tensor masks[ATTNCHECK_MOST_MASKS];
} attncheck_masks;

typedef struct attncheck_mask_builder {
  uint32_t size;
  int64_t pad_id; /* The one that it assumes, if it does not take [pad_id]. */
  int32_t (*build)(void* context, const attncheck_mask_call* call, attncheck_masks* result,
                   attncheck_reply* reply);
} attncheck_mask_builder;

/* A model is an [encoder], a [decoder], or an encoder-decoder [source]; otherwise --expect says.
 * It identifies pads from `real` [pad_mask] or from their id [pad_id]. They are on the right,
 * unless it takes [left_pads] and counts positions from the first real token. Its `supports` names
 * the dtypes that it runs in, and its longest sequence: "dtype=f64 q_len<=512 kv_len<=512". */
typedef struct attncheck_model_call {
  uint32_t size;
  uint32_t dtype;
  attncheck_tokens tokens; /* All tokens, including the cached ones. */
  attncheck_tokens source; /* [source] */
  /* [cache] Keep what later calls need. The first `past` tokens are in the cache already, and 0
   * starts a new one. Each call adds one token, unless the model takes [chunks]. */
  int32_t use_cache;
  int32_t want_weights; /* [weights] */
  int64_t past;
  /* [reorder] [batch] or NULL. Sequence b continues what was sequence order[b], as in a beam
   * search. `tokens` and `source` are in the new order. */
  const int32_t* order;
  int64_t capacity; /* [cache] The number of tokens that the cache will hold after its last call. */
  int32_t variant;  /* [cache] The type of cache, as an index into the backend's `variants`. */
  int32_t use_eager;  /* [eager] Use the plain attention, in place of the one under test. */
  int32_t want_calls; /* [attention_calls] */
  /* Give each layer the input of the first layer, and return `layer_outputs`. An output then
   * depends on exactly the tokens that its layer attends to. Set only if the model has `layers`. */
  int32_t isolate_layers;
} attncheck_model_call;

/* Values of attncheck_weights.role: the type of attention layer. */
enum { ATTNCHECK_SELF = 0, ATTNCHECK_ENCODER = 1, ATTNCHECK_CROSS = 2 };

typedef struct attncheck_weights {
  int32_t role;
  attncheck_tensor weights; /* [batch, heads, queries, keys] */
} attncheck_weights;

/* An attention call that the model made. */
typedef struct attncheck_attention_call {
  const attncheck_call* call; /* With the result in `out`. */
  const char* name;           /* Of the function, for reports. */
  int32_t allows_float32;     /* Float64 inputs may get float32 arithmetic. */
} attncheck_attention_call;

typedef struct attncheck_model_output {
  uint32_t size;
  int32_t weights_count;
  /* Logits or hidden states, [batch, positions, width]: of each token past the cache, or of the
   * last position alone. An encoder may give one vector for the whole sequence. */
  attncheck_tensor out;
  attncheck_tensor encoded; /* [encoded] The encoder's output, [batch, source length, width]. */
  const attncheck_weights* weights;
  attncheck_tensor layer_outputs; /* [layers, batch, positions, width] */
  const attncheck_attention_call* calls;
  int32_t call_count;
} attncheck_model_output;

/* The tokens that one layer attends to, according to the model's configuration. A window is a
 * distance between a query and a key. The two differ if the configuration leaves it open. */
typedef struct attncheck_layer {
  int64_t min_window; /* Keys up to this distance must be visible. */
  int64_t max_window; /* Keys past this distance must be hidden; -1 for no limit. */
  int64_t chunk;      /* As in attncheck_call. */
} attncheck_layer;

typedef struct attncheck_model {
  uint32_t size;
  int64_t vocabulary; /* Token ids are below this. */
  int64_t pad_id;     /* No real token has it. */
  int32_t (*forward)(void* context, const attncheck_model_call* call,
                     attncheck_model_output* output, attncheck_reply* reply);
  /* For a model without a source that has a sliding window or chunks; otherwise NULL and 0. */
  const attncheck_layer* layers;
  int32_t layer_count;
} attncheck_model;

#ifdef __cplusplus
}
#endif

#endif
