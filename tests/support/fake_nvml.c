/* A double of libnvidia-ml.so.1. Each answer is the file $FAKE_GPUS/<slot>/<field>, read at
 * every call, which holds a value, "error CODE" or "hang". No file means "not supported".
 * Cards come first, and MIG slices have a "parent". -DOLD_DRIVER leaves out the newer functions. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, TIMEOUT = 10, LOST = 15 };
enum { SLOTS = 16, TEXT = 96, VERSION_MISMATCH = 25, XID_EVENT = 8 };
typedef unsigned long long u64;
typedef struct { char name[8]; } Device;
typedef struct { Device *device; long offset; } EventSet;

static Device devices[SLOTS], host = {"host"};
static int users;

static Device *slot(unsigned number) {
    snprintf(devices[number].name, sizeof host.name, "%u", number % SLOTS);
    return &devices[number];
}

static FILE *open_field(Device *device, const char *field) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("FAKE_GPUS"), device->name, field);
    return fopen(path, "r");
}

static int raw(Device *device, const char *field, char *text) {
    for (;; usleep(5000)) {
        FILE *file = open_field(device, field);
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, TEXT - 1, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return strncmp(text, "error ", 6) ? OK : atoi(text + 6);
    }
}

/* The field "everything" overrides all the others, as when a card falls off the bus. */
static int read_text(Device *device, const char *field, char *text) {
    if (!users) return UNINITIALIZED;
    int code = raw(device, "everything", text);
    return code == NOT_SUPPORTED ? raw(device, field, text) : code;
}

static int read_u64(Device *device, const char *field, u64 *out) {
    char text[TEXT];
    int code = read_text(device, field, text);
    if (code == OK) *out = strtoull(text, NULL, 10);
    return code;
}

static int read_uint(Device *device, const char *field, unsigned *out) {
    u64 value;
    int code = read_u64(device, field, &value);
    if (code == OK) *out = value;
    return code;
}

static int read_string(Device *device, const char *field, char *out, unsigned size) {
    char text[TEXT];
    int code = read_text(device, field, text);
    if (code == OK) snprintf(out, size, "%s", text);
    return code;
}

#define NUMBER(function, field) \
    int function(Device *device, unsigned *out) { return read_uint(device, field, out); }
#define STRING(function, field) \
    int function(Device *device, char *out, unsigned size) { \
        return read_string(device, field, out, size); \
    }

STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetUUID, "uuid")
NUMBER(nvmlDeviceGetIndex, "index")
NUMBER(nvmlDeviceGetPowerUsage, "power_mw")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "power_limit_mw")
NUMBER(nvmlDeviceGetUtilizationRates, "utilization")
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "pcie_width")
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "max_pcie_width")
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus, "retirement_pending")
NUMBER(nvmlDeviceGetGpuInstanceId, "instance")

int nvmlInitWithFlags(unsigned flags) {
    char text[TEXT];
    int code = raw(&host, "start", text);
    users += code == OK;
    return code;
}

int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "an error of the double"; }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return read_uint(&host, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return read_uint(&host, "count", out); }

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return read_string(&host, "driver", out, size);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    int code = index < SLOTS ? read_uint(slot(index), "index", &index) : NOT_SUPPORTED;
    if (code == OK) *out = slot(index);
    return code == NOT_SUPPORTED ? INVALID_ARGUMENT : code;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    char text[TEXT];
    for (unsigned number = 0; number < SLOTS; number++) {
        int code = read_text(slot(number), "uuid", text);
        if (code == LOST || code == UNINITIALIZED) return code;
        if (code == OK && !strcmp(text, uuid)) return *out = slot(number), OK;
    }
    return NOT_FOUND;
}

int nvmlDeviceIsMigDeviceHandle(Device *device, unsigned *out) {
    unsigned parent;
    int code = read_uint(device, "parent", &parent);
    *out = code == OK;
    return code == NOT_SUPPORTED ? OK : code;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *device, Device **out) {
    unsigned parent;
    return read_uint(device, "parent", &parent) ? INVALID_ARGUMENT : (*out = slot(parent), OK);
}

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(Device *device, Pci *out) { return read_uint(device, "bus", &out->bus); }

int nvmlDeviceGetClockInfo(Device *device, unsigned clock, unsigned *out) {
    return clock == 1 ? read_uint(device, "sm_clock", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxClockInfo(Device *device, unsigned clock, unsigned *out) {
    return clock == 1 ? read_uint(device, "max_sm_clock", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEccErrors(Device *device, unsigned type, unsigned counter, u64 *out) {
    return type == 1 && counter == 0 ? read_u64(device, "ecc_errors", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetRemappedRows(Device *device, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    read_uint(device, "remap_pending", pending);
    read_uint(device, "remap_failed", failed);
    return read_uint(device, "remapped_rows", uncorrected);
}

int nvmlDeviceGetNvLinkState(Device *device, unsigned link, unsigned *out) {
    char states[TEXT];
    int code = read_text(device, "nvlinks", states);
    if (code != OK) return code;
    return link < strlen(states) ? (*out = states[link] == '1', OK) : INVALID_ARGUMENT;
}

typedef struct { uint32_t id, scope; int64_t time, latency; unsigned type, code, value, rest; } Field;
int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 1;
        field->code = field->id == 230 ? read_uint(device, "recovery", &field->value) : NOT_SUPPORTED;
    }
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, struct { u64 total, free, used; } *out) {
    read_u64(device, "memory_used", &out->used);
    return read_u64(device, "memory_total", &out->total);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *out) {
    return read_uint(device, "temperature", out);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, u64 *out) {
    return read_u64(device, "throttle", out);
}
#else
int nvmlDeviceGetTemperatureV(Device *device, struct { unsigned version, sensor, value; } *out) {
    if (out->version != (sizeof *out | 1 << 24)) return VERSION_MISMATCH;
    return read_uint(device, "temperature", &out->value);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device *device, u64 *out) {
    return read_u64(device, "throttle", out);
}

typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory *out) {
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    read_u64(device, "memory_used", &out->used);
    return read_u64(device, "memory_total", &out->total);
}
#endif

/* The file "xids" has a line "XID INSTANCE" for each event. Earlier ones are not delivered. */
int nvmlEventSetCreate(EventSet **out) { return *out = calloc(1, sizeof **out), OK; }
int nvmlEventSetFree(EventSet *set) { return free(set), OK; }

int nvmlDeviceRegisterEvents(Device *device, u64 types, EventSet *set) {
    FILE *file = types == XID_EVENT ? open_field(device, "xids") : NULL;
    if (!file) return NOT_SUPPORTED;
    fseek(file, 0, SEEK_END);
    *set = (EventSet){device, ftell(file)};
    return fclose(file), OK;
}

typedef struct { Device *device; u64 type, data; unsigned instance, compute_instance; } Event;
int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned milliseconds) {
    FILE *file = open_field(set->device, "xids");
    fseek(file, set->offset, SEEK_SET);
    *out = (Event){set->device, XID_EVENT};
    int found = fscanf(file, "%llu %u", &out->data, &out->instance) == 2;
    if (found) set->offset = ftell(file);
    fclose(file);
    return found ? OK : (usleep(1000 * milliseconds), TIMEOUT);
}
