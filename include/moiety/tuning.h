/* Moiety's autotuner: chooses the tactics of GEMMs and wgrads on a GPU by measuring, and keeps the winners in
 * a file.
 *
 * Planning one with no tactic named takes the process's known winner for it. Without one, it measures if
 * the innermost open scope says so, and otherwise asks the cost model. Scopes and winners belong to the
 * process: every thread sees them, whichever thread made them. A plan that exists keeps its tactics.
 *
 * The environment variable MOIETY_TUNING_FILE names a file whose winners are known from the start. */
#ifndef MOIETY_TUNING_H_
#define MOIETY_TUNING_H_

#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct moiety_tuning moiety_tuning;

/* Opens a scope, which is the innermost until it ends or another begins. The winners in the file at `path`
 * become known. If `measure` is not 0, each new winner is added to that file, which need not exist. A NULL
 * `path` keeps them in memory only. A file that cannot be used costs a warning, never a failure. */
MOIETY_API moiety_status moiety_tuning_begin(const char* path, int32_t measure, moiety_tuning** scope);

/* What the scope has measured so far, as JSON. The scope owns it, until the next report. NULL on failure.
 *
 *   {"problems": [{"key": "device=NVIDIA_H100 ... rows=48", "device": "NVIDIA H100",
 *                  "operation": "gemm" or "wgrad",
 *                  "rows": 48, "groups": 8, "n": 512, "k": 256, "default": "a", "winner": "b",
 *                  "tactics": [{"name": "a", "microseconds": 12.5, "launches": 15},
 *                              {"name": "b", "microseconds": 11.25, "launches": 15},
 *                              {"name": "c", "skipped": "why it was not tried"},
 *                              {"name": "d", "failed": "what went wrong"}]}]} */
MOIETY_API const char* moiety_tuning_report(moiety_tuning* scope);

/* Closes and destroys the scope, and frees the device memory it measured with. Winners stay known. Scopes
 * may end in any order. NULL is allowed. */
MOIETY_API void moiety_tuning_end(moiety_tuning* scope);

/* Forgets every known winner, those of MOIETY_TUNING_FILE too. No file changes. */
MOIETY_API void moiety_tuning_forget(void);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_TUNING_H_ */
