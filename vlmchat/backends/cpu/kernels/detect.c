// Which variants this processor and its system can run. It is a library of its own, built for any processor.
#include <stdbool.h>
#include <string.h>

#if defined __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Linux lets a process use AMX's tiles once it has asked.
static bool tiles_granted(void) {
#if defined __linux__
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
  return false;
#endif
}

static bool has(const char *variant) {
  unsigned a, b, c, d, saved, more = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return false;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves
  __get_cpuid_count(7, 1, &more, &b, &c, &d);
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all(b, bit_AVX2 | bit_BMI | bit_BMI2)) return false;
  if (!all(saved, 0x06)) return false;
  bool avx512 = all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) && all(saved, 0xe0);
  bool vnni = avx512 && all(c, bit_AVX512VNNI), tiles = all(d, 3 << 24) && all(saved, 3 << 17);  // AMX-TILE, AMX-INT8
  if (!strcmp(variant, "amx")) return vnni && tiles && tiles_granted();
  if (!strcmp(variant, "avx512vnni")) return vnni;
  if (!strcmp(variant, "avx512")) return avx512;
  if (!strcmp(variant, "avxvnni")) return all(more, bit_AVXVNNI);
  return !strcmp(variant, "avx2");
}

#elif defined __APPLE__
static bool has(const char *variant) { return !strcmp(variant, "neon"); }

#else
#include <sys/auxv.h>

enum { HAS_DOT_PRODUCT = 1 << 20 };  // HWCAP_ASIMDDP

static bool has(const char *variant) { return !strcmp(variant, "neon") && getauxval(AT_HWCAP) & HAS_DOT_PRODUCT; }
#endif

__attribute__((visibility("default"))) bool can_run(const char *variant) {
  return !strcmp(variant, "plain") || has(variant);
}
