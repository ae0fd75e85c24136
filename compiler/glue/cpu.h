#include "program.h"

/* NULL if this CPU runs the program, or else advice that names a target which it does run. */
const char *cpu_advice(void);

/* Between these, subnormals are zero (they are slow) and rounding is to nearest, whatever the caller had set.
 * Inputs and weights are finite, so any infinity or NaN starts with an overflow, which `float_leave` reports. */
typedef struct { uint64_t control, status; } float_state;
float_state float_enter(void);
int float_leave(float_state saved);

void cpu_pause(void);
