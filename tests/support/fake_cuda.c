/* A double of the part of libcuda.so.1 that lists devices. The fake* functions set it up. */
#include <string.h>

enum { OK, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, SLOTS = 16 };
static struct { char uuid[16]; int active; } devices[SLOTS];
static int count, failure;

void fakeAddDevice(const char *uuid) { memcpy(devices[count++].uuid, uuid, 16); }
void fakeCreateContext(int device) { devices[device].active = 1; }
void fakeFail(int code) { failure = code; }

int cuDeviceGetCount(int *out) { return *out = count, count ? failure : NOT_INITIALIZED; }
int cuDeviceGet(int *out, int index) { return *out = index, index < count ? OK : INVALID_DEVICE; }
int cuDeviceGetUuid_v2(char *out, int device) { return memcpy(out, devices[device].uuid, 16), OK; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = devices[device].active, OK;
}
