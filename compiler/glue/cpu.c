/* Everything that differs between instruction sets. Built for the oldest CPU of each, so it runs anywhere. */
#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>

static int has_feature(cpu_feature feature) {
  unsigned registers[4];
  return __get_cpuid_count(feature.leaf, 0, registers, registers + 1, registers + 2, registers + 3) &&
         registers[feature.reg] >> feature.bit & 1;
}

/* Wide registers also need a kernel that saves them. Called only once the OSXSAVE bit has been seen. */
static int saves_state(uint32_t needed) {
  uint32_t low = 0, high;
  if (needed) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & needed) == needed;
}

#define READ(value, name) do { uint32_t word; __asm__ volatile("stmxcsr %0" : "=m"(word)); value = word; } while (0)
#define WRITE(name, value) do { uint32_t word = value; __asm__ volatile("ldmxcsr %0" : : "m"(word)); } while (0)
#define KERNEL_MODE 0x9fc0 /* flush to zero, every exception masked, subnormal inputs are zero */
#define OVERFLOWED 0x8
void cpu_pause(void) { __asm__ volatile("pause"); }

#else
#include <sys/auxv.h>

static int has_feature(cpu_feature feature) { return getauxval(AT_HWCAP) >> feature.bit & 1; }
static int saves_state(uint32_t needed) { return !needed; }

#if defined(__aarch64__)
#define READ(value, name) __asm__ volatile("mrs %0, " name : "=r"(value))
#define WRITE(name, value) __asm__ volatile("msr " name ", %0" : : "r"((uint64_t)(value)))
#else
#define READ(value, name) do { uint32_t word; __asm__ volatile("vmrs %0, fpscr" : "=r"(word)); value = word; } while (0)
#define WRITE(name, value) __asm__ volatile("vmsr fpscr, %0" : : "r"((uint32_t)(value)))
#endif
#define KERNEL_MODE (1u << 24) /* flush to zero */
#define OVERFLOWED 0x4
void cpu_pause(void) { __asm__ volatile("yield"); }
#endif

/* Only AArch64 has control and status in two registers; elsewhere both names mean the one. */
float_state float_enter(void) {
  float_state saved;
  READ(saved.control, "fpcr");
  READ(saved.status, "fpsr");
#if defined(__aarch64__)
  WRITE("fpsr", 0);
#endif
  WRITE("fpcr", KERNEL_MODE);
  return saved;
}

int float_leave(float_state saved) {
  uint64_t status;
  READ(status, "fpsr");
#if defined(__aarch64__)
  WRITE("fpsr", saved.status);
#endif
  WRITE("fpcr", saved.control);
  return (status & OVERFLOWED) != 0;
}

static int has_level(const cpu_level *level) {
  for (uint32_t i = 0; i < level->count; i++)
    if (!has_feature(level->features[i])) return 0;
  return saves_state(level->saved_state);
}

const char *cpu_advice(void) {
  const cpu_level *level = the_program.levels;
  while (!has_level(level)) level++;
  return level->advice;
}
