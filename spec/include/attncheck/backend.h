/* The interface between attncheck and a kernel under test. C99, with no dependencies.
 *
 * A backend is a shared library that exports attncheck_get_backend(). Structs that begin with
 * `size` grow only at the end, and a new argument reaches only backends that list it in `takes`,
 * so a plugin keeps working with later releases. docs/spec.md says what a call means. */
#ifndef ATTNCHECK_BACKEND_H
#define ATTNCHECK_BACKEND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNCHECK_ABI_VERSION 1

/* Each value is DLPack's DLDataType as one integer: code | bits << 8 | lanes << 16. */
enum {
  ATTNCHECK_F16 = 0x11002,
  ATTNCHECK_BF16 = 0x11004,
  ATTNCHECK_F32 = 0x12002,
  ATTNCHECK_F64 = 0x14002,
  ATTNCHECK_BOOL = 0x10806, /* one byte, 0 or 1 */
  ATTNCHECK_I32 = 0x12000,
  /* These hold the codes and descales of quantized tensors. */
  ATTNCHECK_E4M3 = 0x1080a, /* float8_e4m3fn: at most 448, with NaN and no infinity */
  ATTNCHECK_E5M2 = 0x1080c,
  ATTNCHECK_I8 = 0x10800,
  ATTNCHECK_E8M0 = 0x1080e /* 2^(byte - 127); 255 is NaN */
};

/* The formats of a quantized tensor. An element's value is its code times its descale. The last
 * three are block formats, with a descale for each ATTNCHECK_BLOCK_COLUMNS elements of a row. */
enum {
  ATTNCHECK_FORMAT_NONE = 0,
  ATTNCHECK_FORMAT_E4M3 = 1,  /* [e4m3] */
  ATTNCHECK_FORMAT_E5M2 = 2,  /* [e5m2] */
  ATTNCHECK_FORMAT_INT8 = 3,  /* [int8] I8 codes. They always have a descale. */
  ATTNCHECK_FORMAT_MXFP8 = 4, /* [mxfp8] E4M3 codes and E8M0 descales. */
  ATTNCHECK_FORMAT_Q8_0 = 5,  /* [q8_0] I8 codes from -127 to 127, and F16 descales. */
  ATTNCHECK_FORMAT_Q4_0 = 6   /* [q4_0] I8 codes from -8 to 7, and F16 descales of either sign. */
};

enum { ATTNCHECK_BLOCK_COLUMNS = 32 };

/* The shape of the float32 descales of the formats that have no blocks. */
enum {
  ATTNCHECK_DESCALE_NONE = 0,   /* They are absent, which means 1. */
  ATTNCHECK_DESCALE_TENSOR = 1, /* [tensor_descale] [1, 1, 1, 1] */
  ATTNCHECK_DESCALE_HEAD = 2,   /* [head_descale] [batch, kv_heads, 1, 1], for Q too. */
  ATTNCHECK_DESCALE_TOKEN = 3   /* [token_descale] The shape of k, with a last axis of size 1. */
};

/* Which columns a rotary embedding pairs. Pair p is rotated by column p of the tables. */
enum {
  ATTNCHECK_ROTARY_NONE = 0,
  ATTNCHECK_ROTARY_INTERLEAVED = 1, /* [rotary_interleaved] 2 * p and 2 * p + 1 */
  ATTNCHECK_ROTARY_HALF = 2         /* [rotary_half] p and p + rotary_dim / 2 */
};

/* A strided view of host memory, valid during the call. */
typedef struct attncheck_tensor {
  void* data;        /* Element [0,0,0,0], or NULL when the tensor is absent. */
  uint32_t dtype;    /* ATTNCHECK_F32 and so on. */
  int32_t rank;      /* How many trailing axes the caller's tensor has. The others have size 1. */
  int64_t shape[4];  /* Always four axes. */
  int64_t stride[4]; /* In elements, never negative. An axis of size 1 may have any stride. */
  void* storage;     /* The whole buffer around `data`, with its gaps and canaries. */
  size_t storage_bytes;
} attncheck_tensor;

/* One attention call. An absent argument is NULL or 0, unless its comment says otherwise. The word
 * in brackets is the one that a backend lists in `takes` to receive the argument. */
typedef struct attncheck_call {
  uint32_t size;   /* sizeof(attncheck_call) in the suite. */
  int32_t threads; /* [threads] How many threads to use; otherwise 1. */
  int32_t variant; /* An index into the backend's `variants`. Treat an unknown one as 0. */
  int32_t batch;   /* The number of sequences, however they are stored. */

  /* Contiguous, 64-byte aligned and of one dtype, unless the backend takes [strides],
   * [inner_strides], [unaligned] or [mixed_dtypes]. */
  attncheck_tensor q;   /* [batch, heads, q_len, head_dim] */
  attncheck_tensor k;   /* [batch, kv_heads, kv_len, head_dim]; kv_heads < heads is [groups] */
  attncheck_tensor v;   /* [batch, kv_heads, kv_len, v_dim]; v_dim != head_dim is [v_dim] */
  attncheck_tensor out; /* [batch, heads, q_len, v_dim]. Write every element. */
  double scale;         /* 1 / sqrt(head_dim), unless the backend takes [scale]. */

  /* Rules on position. Query i has key position pos = i [top_left], or at
   * pos = i + kv_end - q_end [bottom_right]. Key j is visible when every rule given allows it. */
  int32_t bottom_right;
  int32_t causal;       /* [causal] j <= pos, or j is among the first `prefix` real keys. */
  int64_t prefix;       /* [prefix] */
  int64_t window_left;  /* [window] j >= pos - window_left; -1 for no limit. */
  int64_t window_right; /* [window] j <= pos + window_right; -1 for no limit. */
  int64_t chunk;        /* [chunk] j and pos share a run of `chunk` slots, counted from kv_begin. */

  /* Padding. Sequence b has the real keys kv_begin[b] <= j < kv_end[b], and queries likewise. A pad
   * query has no visible key. Slots from kv_end on may hold NaN. */
  const int32_t* kv_begin; /* [kv_left_pads] [batch]; absent means 0. */
  const int32_t* kv_end;   /* [kv_lens] [batch]; absent means kv_len. */
  const int32_t* q_begin;  /* [q_left_pads] [batch]; absent means 0. */
  const int32_t* q_end;    /* [q_lens] [batch]; absent means q_len. */
  const uint8_t* kv_hole;  /* [holes] [batch * kv_len]; 1 marks a pad among the real keys. */

  /* [documents] A query sees only keys with its own document id. */
  const int32_t* q_document;  /* [batch * q_len] */
  const int32_t* kv_document; /* [batch * kv_len] */

  /* [batch, heads, q_len, kv_len]. True means visible [bool_mask]; a float is added to the score
   * [additive_mask], and has q's dtype unless the backend takes [mask_dtype]. With
   * [broadcast_mask], any axis may have size 1 and the rank may be lower. */
  attncheck_tensor mask;

  double softcap;            /* [softcap] s = softcap * tanh(s / softcap), before any bias. */
  const float* alibi_slopes; /* [alibi] [heads]; adds -slope * |pos - j|. */
  const float* sinks;        /* [sinks] [heads]; one more logit, with no value. */

  /* [lse] Output, contiguous [batch, heads, q_len, 1]: the log of the softmax's denominator, sink
   * included. Float32, or float64 when q is. */
  attncheck_tensor lse;
  /* [weights] Output, contiguous [batch, heads, q_len, kv_len], in out's dtype. */
  attncheck_tensor weights;

  /* [packed] Sequences are concatenated: q, out and lse have batch size 1, and sequence b owns
   * their rows offsets[b] <= i < offsets[b + 1]. So do k and v, unless they are paged. */
  const int32_t* q_offsets;  /* [batch + 1] */
  const int32_t* kv_offsets; /* [batch + 1] */

  /* [paged] k and v are [pages, kv_heads, page_size, dim]. Slot j of sequence b is row
   * j % page_size of page page_table[b * pages_per_sequence + j / page_size]. kv_end is given, and
   * entries past it are stale. kv_len is pages_per_sequence * page_size. */
  const int32_t* page_table;
  int64_t pages_per_sequence;

  /* [append] Contiguous [batch, kv_heads, q_len, dim]. Before it attends, the backend stores row i
   * in slot kv_end - q_len + i of k and v, and changes no other slot. kv_end is given. */
  attncheck_tensor k_new;
  attncheck_tensor v_new;

  /* Tuning arguments. They select code, and must not change the result. 0 keeps the default. */
  int32_t num_splits; /* [num_splits] The number of parts into which to split the keys. */
  int32_t tuning;     /* [tuning] An index that the backend maps to its other tuning arguments. */

  /* [backward] A training step is two calls to run(). Both have `gradients` set and the same
   * arguments in the same memory. The first is the forward pass. The second has `is_backward` set,
   * reads out, lse and saved_lse as the first wrote them, and writes the gradients. Other calls may
   * come between the two, and the second may be omitted. */
  uint32_t gradients;  /* ATTNCHECK_DQ | ATTNCHECK_DK | ATTNCHECK_DV, or fewer [grad_subsets]. */
  int32_t is_backward; /* 1 in the second call. */
  int32_t step_slot;   /* Under ATTNCHECK_STEP_SLOTS. Steps that overlap have different slots. */
  /* Scratch memory with the shape and dtype of lse, for the forward pass to fill. It is not judged.
   */
  attncheck_tensor saved_lse;
  /* These are present only in the second call. dout has the shape and dtype of out. It is
   * contiguous, or with [dout_strides] has any strides, 0 included. */
  attncheck_tensor dout;
  attncheck_tensor dlse; /* [dlse] The gradient of lse. It is 0 in a row with no visible key. */
  /* Outputs, each present if `gradients` names it. Write every element. dq, dk and dv have the
   * shapes and dtypes of q, k and v, and strides of their own if those are not contiguous. */
  attncheck_tensor dq;
  attncheck_tensor dk;
  attncheck_tensor dv;
  attncheck_tensor dmask;  /* [dmask] Contiguous, with the shape and dtype of an additive mask. */
  attncheck_tensor dsinks; /* [dsinks] Float32 [1, heads, 1, 1]. */

  /* [dropout] Each weight is set to 0 with this probability, and the others are divided by
   * 1 - dropout. The sum in lse is not affected. Which weights are dropped must depend only on the
   * next two members and on the arguments that are not values of tensors. */
  double dropout;
  uint64_t dropout_seed;
  /* The number of forward passes since the generator was seeded. A call with n > 0 directly follows
   * the one with n - 1, so a backend with a stateful generator seeds it where this is 0. */
  int32_t dropout_call;

  /* Quantized inputs. A tensor with a format holds codes, and so do k_new, v_new and qv. A backend
   * names each format that it takes. k and v have the same format unless it takes [mixed_formats].
   * With [fp8_q], q may have their fp8 format too; out then keeps a dtype of 16 or 32 bits. */
  int32_t q_format; /* ATTNCHECK_FORMAT_NONE and so on. */
  int32_t k_format;
  int32_t v_format;
  int32_t descale; /* ATTNCHECK_DESCALE_NONE and so on. */
  /* Descales for each token or block are packed, paged and indexed like k, and may be NaN where k
   * may. For a block format, the last axis has size dim / ATTNCHECK_BLOCK_COLUMNS. Descales are
   * contiguous unless the backend takes [strides]. */
  attncheck_tensor q_descale;
  attncheck_tensor k_descale;
  attncheck_tensor v_descale;

  /* Latent attention. [v_in_k] v is a view of the first v_dim columns of k, with the same data,
   * strides and storage, and v_descale equals k_descale. */
  int32_t v_in_k;
  /* [qv] [batch, heads, q_len, v_dim], with the dtype, packing and descale of q. The score is
   * scale * (q.k + qv.v). A backend that takes no [scale] still gets 1 / sqrt(head_dim). */
  attncheck_tensor qv;

  /* Sparse attention. A call has at most one of these three, and then has no `mask`. A key is
   * visible only if the rules on position and the lengths allow it too.
   *
   * [indices] I32 [batch, kv_heads, q_len, top_k], packed like q: the slots that a query may see,
   * counted within its own sequence. They are distinct, in any order, and never pads. An entry of
   * -1, at any index of the list, is ignored. With [large_indices], so is one of kv_len or more. */
  attncheck_tensor indices;
  /* [block_mask] Bool [batch, heads, ceil(q_len / q_block), ceil(kv_len / kv_block)], never packed.
   * Query i may see key j if element [b, h, i / q_block, j / kv_block] is true. */
  attncheck_tensor block_mask;
  int64_t q_block;
  int64_t kv_block;
  /* [tree_mask] Bool [batch, 1, q_len, q_len], never packed. The queries are draft tokens, whose
   * keys are the last q_end real slots. Query i may see slot kv_end - q_end + n if element
   * [b, 0, i, n] is true, which means that n is i or an ancestor of i. It may see all earlier
   * slots. */
  attncheck_tensor tree_mask;

  /* Rotary embeddings, which need k_new. The backend rotates the first rotary_dim columns of q and
   * k_new, and stores the rotated keys. A pair (x, y) becomes (x cos - y sin, x sin + y cos). The
   * row of the tables for new key i is its slot, kv_end - q_len + i. Query i uses the same row if
   * the call is causal or has a window; otherwise every query uses row kv_end - q_len. */
  int32_t rotary; /* ATTNCHECK_ROTARY_NONE and so on. */
  /* Contiguous [1, 1, at least kv_len, rotary_dim / 2], in the dtype of q. */
  attncheck_tensor rotary_cos;
  attncheck_tensor rotary_sin;

  /* [cache_batch_idx] [batch]. Sequence b has its keys and values at this index of the first axis
   * of k and v, which is longer than `batch`. The call is neither packed nor paged. */
  const int32_t* cache_batch_idx;
} attncheck_call;

/* The bits of attncheck_call.gradients. */
enum {
  ATTNCHECK_DQ = 1,
  ATTNCHECK_DK = 2,
  ATTNCHECK_DV = 4,
  ATTNCHECK_DMASK = 8,
  ATTNCHECK_DSINKS = 16
};

enum { ATTNCHECK_STEP_SLOTS = 3 };

/* What run() returns. */
enum {
  ATTNCHECK_OK = 0,
  ATTNCHECK_UNSUPPORTED = 1, /* Declined. Counted and reported, never as a pass. */
  ATTNCHECK_ERROR = 2,       /* A failure, or a refusal of inconsistent arguments. */
  ATTNCHECK_FATAL = 3        /* A failure after which the process must not be used again. */
};

/* Precision classes: declared approximations, each of which widens the bound. Without
 * any, scores and sums are kept in float32 or better. They combine with |. */
enum {
  ATTNCHECK_ROUNDED_Q = 1,      /* Q or K is scaled or converted, and rounded to an input type. */
  ATTNCHECK_ROUNDED_SCORES = 2, /* Scores are stored in the input type. */
  ATTNCHECK_TF32 = 4,           /* Float32 products keep 10 bits of each factor. */
  ATTNCHECK_NARROW_ACCUMULATOR = 8, /* Sums over keys or queries are kept in the input type. */
  ATTNCHECK_ROUNDED_DP = 16,        /* The gradients of the weights are stored in the input type. */
  ATTNCHECK_INT8_Q = 32, /* Q is quantized to int8, with a scale for each 32 columns of a row. */
  ATTNCHECK_INT8_QK = 64 /* Q and K are quantized to int8, with scales that tokens may share. */
};

/* Optional information from the backend about one call. It is initially empty. */
typedef struct attncheck_reply {
  uint32_t size;
  uint32_t precision; /* Classes that hold for this call, besides the declared ones. */
  char path[48];      /* The code path taken. Reports count the cases that reached each. */
  /* Why the call was declined or failed; its first line groups failures. With ATTNCHECK_OK, a note
   * that is printed if the result is wrong, such as the tuning values that were used. */
  char message[4096];
  /* The time that this call spent compiling. Set it only if `size` covers it. */
  double compile_seconds;
} attncheck_reply;

/* Buffers that the adapter copies, so that the kernel never touches the suite's own. Checks that
 * would test only the adapter are then not counted. They combine with |. */
enum {
  ATTNCHECK_COPIES_INPUTS = 1, /* The kernel works on copies, as on a device: no guard pages. */
  ATTNCHECK_COPIES_OUTPUT = 2, /* The kernel allocates its result: no canaries or out_layout. */
  ATTNCHECK_COPIES_TO_GPU = 4  /* The copies are on a GPU, so real shapes get their full sizes. */
};

/* Strings may be NULL, and must outlive the process's use of the backend. */
typedef struct attncheck_backend {
  uint32_t size;        /* sizeof(attncheck_backend) in the plugin. */
  uint32_t abi_version; /* ATTNCHECK_ABI_VERSION */
  const char* version;  /* Of the library under test, for reports. */
  const char* takes;    /* The arguments it takes: "causal top_left kv_lens". "all" is every
                           word up to [append]; one from a later release must be named. */
  const char* supports; /* A constraint on cases: "dtype=f16,bf16 head_dim=64,128". */
  const char* declares; /* Its conventions: "empty_rows=nan precision=rounded_q". */
  const char* variants; /* Names of kernels that call.variant chooses among: "math fused". */
  /* If set, why the backend cannot run on this machine. */
  const char* unavailable;
  /* For a plugin that holds several backends: a line for each, with its name, a tab and a note. */
  const char* catalog;
  /* The fraction of the default case count to run, in (0, 1]; 0 means 1. */
  double effort;
  /* Seconds after which a small call counts as hung; 0 for the default. */
  double timeout;
  void* context; /* Passed to run(). */
  int32_t (*run)(void* context, const attncheck_call* call, attncheck_reply* reply);
  /* A test target that is not a kernel sets one of these instead of run. See model.h. */
  const struct attncheck_mask_builder* mask_builder;
  const struct attncheck_model* model;
  /* Names of the kernel's parameters that the adapter never passes or never varies, for reports. */
  const char* unpassed_parameters;
  uint32_t copies; /* ATTNCHECK_COPIES_INPUTS and so on. */
  /* What an adapter inferred about the kernel, as lines of key=value. `limits` is a constraint. */
  const char* interface;
} attncheck_backend;

/* `name` is the text after the colon in PLUGIN:NAME, or "". Returns NULL for an unknown name. */
__attribute__((visibility("default"))) const attncheck_backend* attncheck_get_backend(
    const char* name);

#ifdef __cplusplus
}
#endif

#endif
