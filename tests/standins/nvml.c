/* A stand-in for libnvidia-ml.so.1. Its state is in the folder STATE (see nvml.py):
 *   cards    a line a card: MIB MAJOR MINOR NAME
 *   driver   CUDA_VERSION IN_CONTAINER VERSION
 *   split    if it exists, MIG has split every card, and only the slice at place 2, a quarter, is left
 *   claims   a line a claim: CARD PID BYTES; it counts while that process lives
 */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <signal.h>
#include <unistd.h>

typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned instance, compute_instance; } process;
typedef struct { bytes mib; int major, minor; char name[96]; } card;
enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15 };
#define SLICE 256
#define IS_SLICE(handle) ((intptr_t)(handle) & SLICE)
#define IS_SPLIT (access(STATE "/split", F_OK) == 0)
#define INDEX(handle) ((int)((intptr_t)(handle) % SLICE) - 1)

static int read_cards(int wanted, card *out) {
  FILE *file = fopen(STATE "/cards", "r");
  int count = 0;
  card one;
  while (file && fscanf(file, "%llu %d %d %95[^\n]", &one.mib, &one.major, &one.minor, one.name) == 4)
    if (count++ == wanted) *out = one;
  if (file) fclose(file);
  return count;
}

static card card_of(void *handle) { card one = {0}; read_cards(INDEX(handle), &one); return one; }

static int read_driver(int *cuda, char *version) {
  FILE *file = fopen(STATE "/driver", "r");
  int in_container = 0;
  if (file && fscanf(file, "%d %d %31s", cuda, &in_container, version) != 3) *cuda = 0;
  if (file) fclose(file);
  return in_container;
}

static unsigned read_claims(void *handle, process *out, unsigned room, bytes *sum) {
  FILE *file = fopen(STATE "/claims", "r");
  unsigned count = 0, pid;
  int index, cuda;
  char version[32];
  int hidden = read_driver(&cuda, version);
  bytes size;
  *sum = 0;
  while (file && fscanf(file, "%d %u %llu", &index, &pid, &size) == 3) {
    if (index != INDEX(handle) || (kill(pid, 0) && errno != EPERM)) continue;
    if (out && count < room) out[count] = (process){hidden ? pid + 5000000 : pid, hidden ? 0 : size, -1, -1};
    count++;
    *sum += size;
  }
  if (file) fclose(file);
  return count;
}

int nvmlInit(void) { return getenv("STANDIN_NVML_ERROR") ? atoi(getenv("STANDIN_NVML_ERROR")) : OK; }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetCudaDriverVersion(int *cuda) { char version[32]; read_driver(cuda, version); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *cuda) { return nvmlSystemGetCudaDriverVersion(cuda); }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { int cuda; read_driver(&cuda, text); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = read_cards(-1, 0); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  *handle = (void *)(intptr_t)(index + 1);
  if (getenv("STANDIN_NVML_LOST") && atoi(getenv("STANDIN_NVML_LOST")) == (int)index) return LOST;
  return (int)index < read_cards(-1, 0) ? OK : INVALID;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
  *count = IS_SPLIT ? 7 : 0;
  return IS_SLICE(handle) ? INVALID : OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned place, void **slice) {
  *slice = (void *)((intptr_t)handle | SLICE);
  return !IS_SPLIT ? NOT_SUPPORTED : place == 2 ? OK : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *slice, void **handle) {
  *handle = (void *)((intptr_t)slice % SLICE);
  return IS_SLICE(slice) ? OK : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
  unsigned index;
  if (sscanf(uuid, "MIG-%8u", &index) == 1)
    return nvmlDeviceGetMigDeviceHandleByIndex((void *)(intptr_t)(index + 1), 2, handle);
  return sscanf(uuid, "GPU-%8u", &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, handle) : NOT_FOUND;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned room) {
  snprintf(text, room, "GPU-%08d-aaaa-bbbb-cccc-000000000000", INDEX(handle));
  return OK;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned room) {
  card one = card_of(handle);
  snprintf(text, room, "%s%s", one.name, IS_SLICE(handle) ? " MIG 2g.10gb" : "");
  return OK;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
  card one = card_of(handle);
  *major = one.major, *minor = one.minor;
  return IS_SLICE(handle) ? INVALID : OK;
}

int nvmlDeviceGetMemoryInfo(void *handle, bytes *total_free_used) {
  bytes total = (card_of(handle).mib << 20) / (IS_SLICE(handle) ? 4 : 1), used;
  if (IS_SPLIT && !IS_SLICE(handle)) return NO_PERMISSION;
  read_claims(handle, 0, 0, &used);
  total_free_used[0] = total, total_free_used[1] = total - used, total_free_used[2] = used;
  return OK;
}

/* Each process keeps the card a fifth busy. */
static unsigned use(void *handle) { bytes sum; unsigned n = read_claims(handle, 0, 0, &sum); return n > 5 ? 100 : 20 * n; }
int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) { rates[0] = use(handle); rates[1] = 0; return OK; }
int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) { *milliwatts = 50000 + 2000 * use(handle); return OK; }

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, process *out) {
  unsigned room = *count;
  bytes sum;
  *count = read_claims(handle, out, room, &sum);
  return *count > room ? TOO_SMALL : OK;
}
