/* A stand-in for libcuda.so.1 as a client of the daemon in mps_control.py, which cites the rules.
   cuLaunchKernel takes one argument here: whether the kernel causes a fatal fault. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { OK = 0, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700, RPC_FAILURE = 806 };
static int server = -1, initialized, active, own_fault;
static __thread void *current;

static int ask(const char *line) {
  char reply[16] = {0};
  if (server < 0) return own_fault;
  if (send(server, line, strlen(line), MSG_NOSIGNAL) < 0 || read(server, reply, 15) <= 0) return RPC_FAILURE;
  return atoi(reply);
}

/* If no daemon answers, the program goes on without MPS. */
int cuInit(unsigned flags) {
  struct sockaddr_un address = {AF_UNIX};
  char line[256], *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (initialized) return OK;
  if (pipes) {
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", pipes);
    server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(server, (struct sockaddr *)&address, sizeof address)) server = -1;
  }
  snprintf(line, sizeof line, "@connect %s\n", visible ? visible : "0");
  int status = ask(line);
  initialized = !status;
  return status;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = active;
  return initialized ? OK : NOT_INITIALIZED;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = &active, active = initialized;
  return initialized ? OK : NOT_INITIALIZED;
}

int cuCtxSetCurrent(void *context) { current = context; return OK; }
int cuCtxSynchronize(void) { return current ? ask("@synchronize\n") : INVALID_CONTEXT; }

int cuLaunchKernel(int faulty) {
  if (faulty) own_fault = ILLEGAL_ADDRESS;
  return current ? ask(faulty ? "@fault\n" : "@launch\n") : INVALID_CONTEXT;
}
