// A stand-in for the CUDA runtime, the CUDA driver and nvJPEG. cuda_standin.py builds it, and redirects each
// entry point NAME in DALI's libraries to standin_NAME here.
//
// "Device" memory is host memory, and copies happen at once. DALI's kernels do not run; the package's do, as
// g++ has built them. What is modelled is order: the host and each stream have a vector clock, which says how
// much of every other one they have waited for.
//
// No CUDA header is needed: handles are pointers, enums are ints, and the few structs are written by offset.
// An entry point omits the trailing arguments that it ignores, which the x86-64 calling convention allows.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

// ---- The pretended machine: two H100s

constexpr int kDevices = 2;
constexpr int kComputeMajor = 9;
constexpr int kMultiprocessors = 132;
constexpr int kThreadsPerMultiprocessor = 2048;
constexpr int kThreadsPerBlock = 1024;
constexpr int kMaxBlockZ = 64;
constexpr int kMaxGridX = INT32_MAX;
constexpr int kMaxGridYZ = 65535;
constexpr int kWarpSize = 32;
constexpr int kSharedPerBlock = 48 << 10;
constexpr int kSharedPerBlockOptIn = 227 << 10;
constexpr int kSharedPerMultiprocessor = 228 << 10;
constexpr int kTextureAlignment = 512;
constexpr int kPitchAlignment = 32;
constexpr size_t kTotalMemory = size_t{80} << 30;
constexpr size_t kMappingGranularity = 2 << 20;

enum Status {
  kOk = 0,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kLaunchFailed = 719,
};

struct Dim3 {
  unsigned x, y, z;
};

// ---- State

// For each timeline (the host, then the streams), how many of its steps are known to have finished.
using Clock = std::vector<uint64_t>;
constexpr size_t kHostTimeline = 0;

struct Stream {
  size_t timeline;
  int device;
  bool non_blocking = false;
  Clock clock = {};

  bool is_default() const { return timeline <= kDevices; }
};

struct Event {
  int device;
  Clock clock = {};
};

using Ranges = std::multimap<const char*, size_t>;  // start -> bytes

// The g++ build's entry point. A CUfunction is the context that it was loaded in.
using Interpreter = bool (*)(int blocks, void** arguments);

struct State {
  std::recursive_mutex mutex;
  bool recording = false;
  std::string log;  // one JSON object a line
  // One clock for all host threads, because their own locks and queues are invisible from here.
  Clock host;
  std::vector<Stream*> streams = {new Stream{1, 0}, new Stream{2, 1}};  // each device's default comes first
  Ranges device_memory, pinned_memory, borrowed_memory;                 // borrowed: the caller's tensors
  std::vector<std::string> unmodelled_names;
  unsigned contexts_used = 0;                                           // a bit for each device
  size_t free_memory = kTotalMemory;
  std::map<uint64_t, size_t> blocks;  // the bytes of each handle that cuMemCreate has given out
  Interpreter interpreter = nullptr;  // null if the kernels are only to be counted
  std::array<int, 2> capability = {kComputeMajor, 0};  // as the driver reports it
  int launches_without_memory = 0;                     // how many of the interpreter's will fail
  bool capturing = false, capture_is_valid = true;
  int cuda_major = 12;
  std::array<int, 3> nvjpeg_version = {};
};

State& state = *new State;  // never destroyed: DALI still makes calls while the process exits
using Lock = std::lock_guard<std::recursive_mutex>;

struct LaunchConfiguration {
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local int current_device = 0;
thread_local uintptr_t current_context = 0;
thread_local std::vector<uintptr_t> context_stack;
thread_local int last_error = kOk;
thread_local LaunchConfiguration pending_launch;
thread_local int nvjpeg_batch_size = 0;

// A context is its device's number, moved away from null.
constexpr uintptr_t kFirstContext = 0x100;

// Like the real runtime, make the device's context current on first use.
void bind_context() {
  Lock lock(state.mutex);
  current_context = kFirstContext + current_device;
  state.contexts_used |= 1u << current_device;
}

// 0, 1 and 2 are CUDA's names for a default stream. The per-thread one (2) is treated as the legacy one.
bool names_default_stream(void* handle) { return reinterpret_cast<uintptr_t>(handle) <= 2; }

Stream& stream_of(void* handle) {
  Lock lock(state.mutex);
  return names_default_stream(handle) ? *state.streams[current_device] : *static_cast<Stream*>(handle);
}

// Stores a call's result.
template <typename T, typename Value>
int answer(T* out, Value value) {
  *out = value;
  return kOk;
}

// A graph capture in CUDA's default mode is invalidated if any thread allocates, frees, queries or waits.
void invalidate_capture() {
  Lock lock(state.mutex);
  if (state.capturing) state.capture_is_valid = false;
}

// ---- Order. Clocks advance only while recording, so that timings taken outside a recording are DALI's own.

void merge(Clock& into, const Clock& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

// The GPU is as slow as it may be: no recorded work has finished until the host has waited for it.
bool finished(const Clock& work) {
  invalidate_capture();
  if (!state.recording) return true;
  for (size_t i = 0; i < work.size(); ++i) {
    if (work[i] > (i < state.host.size() ? state.host[i] : 0)) return false;
  }
  return true;
}

// The order that CUDA gives without events: new work follows all that the host has waited for, and a default
// stream and the blocking streams of its device wait for one another.
const Clock& catch_up(Stream& stream) {
  if (!state.recording) return stream.clock;
  merge(stream.clock, state.host);
  for (const Stream* other : state.streams) {
    bool both_blocking = !stream.non_blocking && !other->non_blocking;
    if (other->device == stream.device && both_blocking && (stream.is_default() || other->is_default())) {
      merge(stream.clock, other->clock);
    }
  }
  return stream.clock;
}

// Logs one step of `stream`, or of the host if that is null. `type` is a class in cuda_standin.py, and
// `format` gives that class's own fields.
[[gnu::format(printf, 3, 4)]] void log_step(Stream* stream, const char* type, const char* format, ...) {
  Lock lock(state.mutex);
  if (!state.recording) return;
  if (stream) catch_up(*stream);
  size_t timeline = stream ? stream->timeline : kHostTimeline;
  Clock& clock = stream ? stream->clock : state.host;
  clock.resize(state.streams.size() + 1);
  ++clock[timeline];

  char fields[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fields, sizeof fields, format, arguments);
  va_end(arguments);

  state.log += std::string(R"({"type": ")") + type + R"(", "timeline": )" + std::to_string(timeline);
  state.log += R"(, "clock": [)";
  for (size_t i = 0; i < clock.size(); ++i) state.log += (i ? "," : "") + std::to_string(clock[i]);
  state.log += std::string("], ") + fields + "}\n";
}

int host_wait(const char* on, const Clock& work) {
  bool blocks = !finished(work);
  merge(state.host, work);
  log_step(nullptr, "HostWait", R"("on": "%s", "blocks": %s)", on, blocks ? "true" : "false");
  return kOk;
}

int wait_for_device(const char* on) {
  Lock lock(state.mutex);
  Clock work;
  for (const Stream* stream : state.streams) {
    if (stream->device == current_device) merge(work, stream->clock);
  }
  return host_wait(on, work);
}

// ---- Memory

// Pages cost nothing until they are written, so DALI's pools may be as large as on a real card.
char* map_pages(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ | PROT_WRITE, flags, -1, 0);
  return pages == MAP_FAILED ? nullptr : static_cast<char*>(pages);
}

void log_allocation(const char* memory, size_t bytes) {
  invalidate_capture();
  log_step(nullptr, "Allocation", R"("memory": "%s", "nbytes": %zu)", memory, bytes);
}

int allocate(char** out, size_t bytes, bool pinned) {
  Lock lock(state.mutex);
  bind_context();
  *out = map_pages(bytes);
  if (!*out) return last_error = kOutOfMemory;
  (pinned ? state.pinned_memory : state.device_memory).emplace(*out, bytes);
  log_allocation(pinned ? "pinned" : "device", bytes);
  return kOk;
}

int release(char* start) {
  Lock lock(state.mutex);
  invalidate_capture();
  for (Ranges* ranges : {&state.device_memory, &state.pinned_memory}) {
    if (auto range = ranges->find(start); range != ranges->end()) {
      munmap(start, range->second);
      ranges->erase(range);
    }
  }
  return kOk;
}

bool on_device(const char* address) {
  auto holds = [&](const auto& range) {
    return range.first <= address && address < range.first + range.second;
  };
  return std::any_of(state.device_memory.begin(), state.device_memory.end(), holds) ||
         std::any_of(state.borrowed_memory.begin(), state.borrowed_memory.end(), holds);
}

int log_copy(const char* to, const char* from, size_t bytes, int kind, void* stream) {
  constexpr const char* kDirections[] = {"H2H", "H2D", "D2H", "D2D"};
  constexpr int kInferFromPointers = 4;
  Lock lock(state.mutex);
  if (!state.recording) return kOk;
  if (kind == kInferFromPointers) kind = 2 * on_device(from) + on_device(to);
  log_step(&stream_of(stream), "Copy", R"("direction": "%s", "nbytes": %zu)", kDirections[kind], bytes);
  return kOk;
}

template <typename T>
void write_field(char* object, size_t offset, T value) {
  memcpy(object + offset, &value, sizeof value);
}

// ---- Launches

// Why CUDA would refuse this launch, or null.
const char* launch_problem(Dim3 grid, Dim3 block, size_t shared_bytes, const Stream& stream) {
  uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || !threads) return "empty grid or block";
  if (grid.x > kMaxGridX || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ) return "grid too large";
  if (threads > kThreadsPerBlock || block.z > kMaxBlockZ) return "block too large";
  if (shared_bytes > kSharedPerBlockOptIn) return "too much shared memory";
  if (stream.device != current_device) return "stream of another device";
  return nullptr;
}

int log_nvjpeg_decode(const char* function, int images, void* stream) {
  log_step(&stream_of(stream), "NvjpegDecode", R"("function": "%s", "images": %d)", function, images);
  return kOk;
}

// ---- Entry points with no model succeed and do nothing. Each gets its own function, to log its own name.

template <size_t Index>
int unmodelled() {
  log_step(nullptr, "Unmodelled", R"("function": "%s")", state.unmodelled_names[Index].c_str());
  return kOk;
}

template <size_t... Index>
constexpr auto make_unmodelled(std::index_sequence<Index...>) {
  return std::array{unmodelled<Index>...};
}

constexpr auto kUnmodelled = make_unmodelled(std::make_index_sequence<1024>());

}  // namespace

// ---- What cuda_standin.py calls

extern "C" {

void control_set_versions(int cuda_major, int nvjpeg_major, int nvjpeg_minor) {
  state.cuda_major = cuda_major;
  state.nvjpeg_version = {nvjpeg_major, nvjpeg_minor, 0};
}

// Overwrites the start of `function` with a jump. A preloaded library would not do: DALI links the CUDA
// runtime statically. Only this process's copy of the page changes, never the file.
bool control_redirect(char* function, void* target) {
  unsigned char jump[12] = {0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xe0};  // mov rax, target; jmp rax
  memcpy(jump + 2, &target, sizeof target);
  char* page = function - reinterpret_cast<uintptr_t>(function) % getpagesize();
  size_t length = function + sizeof jump - page;
  if (mprotect(page, length, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) return false;
  memcpy(function, jump, sizeof jump);
  return mprotect(page, length, PROT_READ | PROT_EXEC) == 0;
}

void* control_unmodelled(const char* name) {
  if (state.unmodelled_names.size() == kUnmodelled.size()) return nullptr;
  state.unmodelled_names.push_back(name);
  return reinterpret_cast<void*>(kUnmodelled[state.unmodelled_names.size() - 1]);
}

int control_return_true() { return 1; }
int control_return_ok() { return kOk; }

bool control_start_recording() {
  Lock lock(state.mutex);
  if (state.recording) return false;
  for (const Stream* stream : state.streams) merge(state.host, stream->clock);  // start with idle devices
  state.log.clear();
  state.recording = true;
  return true;
}

const char* control_stop_recording() {
  Lock lock(state.mutex);
  state.recording = false;
  return state.log.c_str();
}

void* control_new_stream(int device, bool non_blocking) {
  Lock lock(state.mutex);
  if (device < 0 || device >= kDevices) return nullptr;
  return state.streams.emplace_back(new Stream{state.streams.size() + 1, device, non_blocking});
}

// A default stream's usual handle, 0, names another stream on each device. This one does not.
void* control_default_stream(int device) { return state.streams.at(device); }

// `fields` are those of the class `type` in cuda_standin.py, as JSON. A null stream is the host.
void control_log(Stream* stream, const char* type, const char* fields) { log_step(stream, type, "%s", fields); }

void control_wait_stream(Stream* waiter, Stream* awaited) {
  Lock lock(state.mutex);
  if (state.recording) merge(waiter->clock, catch_up(*awaited));
}

// As torch does on leaving `torch.cuda.device`: no context is made.
void control_select_device(int device) {
  current_device = device;
  current_context = 0;
}

int control_current_device() { return current_device; }

unsigned control_take_contexts_used() {
  Lock lock(state.mutex);
  return std::exchange(state.contexts_used, 0);
}

size_t control_exchange_free_memory(size_t bytes) {
  Lock lock(state.mutex);
  return std::exchange(state.free_memory, bytes);
}

bool control_borrow(const char* start, size_t bytes) {
  Lock lock(state.mutex);
  if (bytes > state.free_memory) return false;
  state.free_memory -= bytes;
  state.borrowed_memory.emplace(start, bytes);
  return true;
}

void control_return_borrowed(const char* start) {
  Lock lock(state.mutex);
  state.free_memory += state.borrowed_memory.extract(start).mapped();
}

void control_set_interpreter(Interpreter interpreter) { state.interpreter = interpreter; }

void control_set_capability(int major, int minor) { state.capability = {major, minor}; }

// A launch allocates too: its threads' local memory, and the kernel's code at its first use.
void control_fail_launches_for_memory(int count) { state.launches_without_memory = count; }

void control_begin_capture() {
  Lock lock(state.mutex);
  state.capturing = state.capture_is_valid = true;
}

void control_invalidate_capture() { invalidate_capture(); }

// Returns whether the capture is still valid.
bool control_end_capture() {
  Lock lock(state.mutex);
  state.capturing = false;
  return state.capture_is_valid;
}

// This library is also loaded as libcuda.so.1, where NVIDIA's Python bindings ask for each entry point.
int cuGetProcAddress_v2(const char* name, void** function) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  std::string entry = std::string("standin_") + name;
  *function = dlsym(self, entry.c_str());
  if (!*function) *function = dlsym(self, (entry + "_v2").c_str());
  return kOk;
}

}  // extern "C"

#define ENTRY(name, ...) extern "C" int standin_##name(__VA_ARGS__)
#define SAME_AS(original, name) extern "C" [[gnu::alias("standin_" #original)]] int standin_##name()
#define NOTHING_TO_DO(name) ENTRY(name) { return kOk; }

// ---- Devices and contexts

NOTHING_TO_DO(cuInit)
NOTHING_TO_DO(cuDevicePrimaryCtxRelease_v2)
ENTRY(cudaDriverGetVersion, int* version) { return answer(version, 13000); }
SAME_AS(cudaDriverGetVersion, cuDriverGetVersion);
ENTRY(cudaRuntimeGetVersion, int* version) { return answer(version, state.cuda_major == 12 ? 12090 : 13000); }
ENTRY(cudaGetLastError) { return std::exchange(last_error, kOk); }
ENTRY(cudaPeekAtLastError) { return last_error; }
ENTRY(cudaGetDeviceCount, int* count) { return answer(count, kDevices); }
SAME_AS(cudaGetDeviceCount, cuDeviceGetCount);
ENTRY(cudaGetDevice, int* device) { return answer(device, current_device); }
ENTRY(cuDeviceGet, int* device, int ordinal) { return answer(device, ordinal); }
ENTRY(cuCtxGetCurrent, uintptr_t* context) { return answer(context, current_context); }
ENTRY(cuCtxGetDevice, int* out) { return current_context ? answer(out, current_device) : kInvalidContext; }

ENTRY(cuDevicePrimaryCtxRetain, uintptr_t* out, int device) {
  Lock lock(state.mutex);
  state.contexts_used |= 1u << device;
  return answer(out, kFirstContext + device);
}

ENTRY(cudaSetDevice, int device) {
  if (device < 0 || device >= kDevices) return last_error = kInvalidDevice;
  current_device = device;
  bind_context();
  return kOk;
}

ENTRY(cuCtxSetCurrent, uintptr_t context) {
  current_context = context;
  current_device = context ? context - kFirstContext : 0;
  return kOk;
}

ENTRY(cuCtxPushCurrent_v2, uintptr_t context) {
  context_stack.push_back(current_context);
  return standin_cuCtxSetCurrent(context);
}

ENTRY(cuCtxPopCurrent_v2, uintptr_t* popped) {
  if (context_stack.empty()) return kInvalidContext;
  if (popped) *popped = current_context;
  standin_cuCtxSetCurrent(context_stack.back());
  context_stack.pop_back();
  return kOk;
}

ENTRY(cudaDeviceGetAttribute, int* value, int attribute) {
  static const auto& known = *new std::map<int, int>{
      {1, kThreadsPerBlock},
      {2, kThreadsPerBlock},  // block x
      {3, kThreadsPerBlock},  // block y
      {4, kMaxBlockZ},
      {5, kMaxGridX},
      {6, kMaxGridYZ},
      {7, kMaxGridYZ},
      {8, kSharedPerBlock},
      {10, kWarpSize},
      {14, kTextureAlignment},
      {16, kMultiprocessors},
      {18, 0},  // not an integrated GPU
      {39, kThreadsPerMultiprocessor},
      {41, 1},  // unified addressing
      {51, kPitchAlignment},
      {81, kSharedPerMultiprocessor},
      {97, kSharedPerBlockOptIn},
      {102, 1},  // virtual memory management
      {115, 1},  // memory pools
  };
  if (attribute == 75 || attribute == 76) return answer(value, state.capability[attribute - 75]);
  if (auto found = known.find(attribute); found != known.end()) return answer(value, found->second);
  log_step(nullptr, "Unmodelled", R"("function": "device attribute %d")", attribute);
  return answer(value, 0);
}
SAME_AS(cudaDeviceGetAttribute, cuDeviceGetAttribute);

ENTRY(cudaGetDeviceProperties, char* properties) {
  bool cuda12 = state.cuda_major == 12;  // CUDA 13 dropped some fields, which moved the later ones
  memset(properties, 0, cuda12 ? 1032 : 1008);
  strcpy(properties, "CUDA stand-in");
  write_field<size_t>(properties, 288, kTotalMemory);
  write_field<size_t>(properties, 296, kSharedPerBlock);
  write_field<int>(properties, 304, 65536);  // registers per block
  write_field<int>(properties, 308, kWarpSize);
  write_field<int>(properties, 320, kThreadsPerBlock);
  write_field<Dim3>(properties, 324, {kThreadsPerBlock, kThreadsPerBlock, kMaxBlockZ});
  write_field<Dim3>(properties, 336, {kMaxGridX, kMaxGridYZ, kMaxGridYZ});
  write_field<int>(properties, 360, kComputeMajor);
  write_field<size_t>(properties, 368, kTextureAlignment);
  write_field<size_t>(properties, 376, kPitchAlignment);
  write_field<int>(properties, cuda12 ? 388 : 384, kMultiprocessors);
  write_field<int>(properties, cuda12 ? 624 : 604, kThreadsPerMultiprocessor);
  write_field<size_t>(properties, cuda12 ? 640 : 624, kSharedPerMultiprocessor);
  write_field<size_t>(properties, cuda12 ? 696 : 672, kSharedPerBlockOptIn);
  return kOk;
}
SAME_AS(cudaGetDeviceProperties, cudaGetDeviceProperties_v2);

// ---- Streams and events. They are never freed, so a late use of one cannot crash the stand-in.

NOTHING_TO_DO(cudaStreamDestroy)
NOTHING_TO_DO(cudaEventDestroy)

ENTRY(cudaStreamCreateWithFlags, void** stream, unsigned flags) {
  constexpr unsigned kNonBlocking = 1;
  bind_context();
  return answer(stream, control_new_stream(current_device, flags & kNonBlocking));
}
SAME_AS(cudaStreamCreateWithFlags, cudaStreamCreateWithPriority);
ENTRY(cudaStreamCreate, void** stream) { return standin_cudaStreamCreateWithFlags(stream, 0); }
ENTRY(cudaStreamGetDevice, void* stream, int* device) { return answer(device, stream_of(stream).device); }
ENTRY(cudaStreamGetId, void* stream, uint64_t* id) { return answer(id, stream_of(stream).timeline); }
SAME_AS(cudaStreamGetId, cuStreamGetId);

ENTRY(cuStreamGetCtx, void* stream, uintptr_t* context) {
  if (names_default_stream(stream) && !current_context) return kInvalidContext;
  return answer(context, kFirstContext + stream_of(stream).device);
}

ENTRY(cudaEventCreate, Event** event) {
  bind_context();
  return answer(event, new Event{current_device});
}
SAME_AS(cudaEventCreate, cudaEventCreateWithFlags);

ENTRY(cudaEventRecord, Event* event, void* stream) {
  Lock lock(state.mutex);
  if (event->device != stream_of(stream).device) return last_error = kInvalidHandle;
  if (state.recording) event->clock = catch_up(stream_of(stream));
  return kOk;
}

ENTRY(cudaStreamWaitEvent, void* stream, Event* event) {
  Lock lock(state.mutex);
  if (state.recording) merge(stream_of(stream).clock, event->clock);
  return kOk;
}

ENTRY(cudaEventQuery, Event* event) {
  Lock lock(state.mutex);
  return finished(event->clock) ? kOk : kNotReady;
}

ENTRY(cudaStreamQuery, void* stream) {
  Lock lock(state.mutex);
  return finished(catch_up(stream_of(stream))) ? kOk : kNotReady;
}

ENTRY(cudaEventSynchronize, Event* event) {
  Lock lock(state.mutex);
  return host_wait("event", event->clock);
}

ENTRY(cudaStreamSynchronize, void* stream) {
  Lock lock(state.mutex);
  return host_wait("stream", catch_up(stream_of(stream)));
}

ENTRY(cudaDeviceSynchronize) { return wait_for_device("device"); }
SAME_AS(cudaDeviceSynchronize, cuCtxSynchronize);

ENTRY(cudaLaunchHostFunc, void* /*stream*/, void (*function)(void*), void* argument) {
  function(argument);
  return kOk;
}

// ---- Allocation

ENTRY(cudaMalloc, char** out, size_t bytes) { return allocate(out, bytes, /*pinned=*/false); }
SAME_AS(cudaMalloc, cudaMallocAsync);
SAME_AS(cudaMalloc, cudaMallocManaged);
ENTRY(cudaMallocHost, char** out, size_t bytes) { return allocate(out, bytes, /*pinned=*/true); }
SAME_AS(cudaMallocHost, cudaHostAlloc);
ENTRY(cudaFreeAsync, char* start) { return release(start); }

ENTRY(cudaFree, char* start) {
  bind_context();
  // The real call usually waits for the device, but does not promise to: log a wait that orders nothing.
  if (start) log_step(nullptr, "HostWait", R"("on": "free", "blocks": true)");
  return release(start);
}
SAME_AS(cudaFree, cudaFreeHost);

ENTRY(cuDeviceTotalMem_v2, size_t* total) { return answer(total, kTotalMemory); }
ENTRY(cudaMemGetInfo, size_t* free, size_t* total) { return answer(free, *total = kTotalMemory); }
SAME_AS(cudaMemGetInfo, cuMemGetInfo_v2);

// DALI's device pool reserves addresses, then maps blocks into them. Here a reservation is usable at once.
ENTRY(cuMemGetAllocationGranularity, size_t* bytes) { return answer(bytes, kMappingGranularity); }
NOTHING_TO_DO(cuMemMap)
NOTHING_TO_DO(cuMemUnmap)
NOTHING_TO_DO(cuMemSetAccess)
NOTHING_TO_DO(cuMemAddressFree)

ENTRY(cuMemAddressReserve, char** out, size_t bytes, size_t alignment) {
  Lock lock(state.mutex);
  alignment = std::max(alignment, kMappingGranularity);
  char* pages = map_pages(bytes + alignment);
  if (!pages) return kOutOfMemory;
  *out = pages + alignment - reinterpret_cast<uintptr_t>(pages) % alignment;
  state.device_memory.emplace(*out, bytes);
  return kOk;
}

ENTRY(cuMemCreate, uint64_t* handle, size_t bytes) {
  Lock lock(state.mutex);
  static uint64_t handles = 0;
  if (bytes > state.free_memory) return kOutOfMemory;
  state.free_memory -= bytes;
  state.blocks[++handles] = bytes;
  log_allocation("device", bytes);
  return answer(handle, handles);
}

ENTRY(cuMemRelease, uint64_t handle) {
  Lock lock(state.mutex);
  state.free_memory += state.blocks.extract(handle).mapped();
  return kOk;
}

struct PointerAttributes {
  int memory_type, device;
  void *device_pointer, *host_pointer;
};

// Any pointer that DALI asks about is said to be on the current device.
ENTRY(cudaPointerGetAttributes, PointerAttributes* attributes, void* pointer) {
  constexpr int kDeviceMemory = 2;
  return answer(attributes, PointerAttributes{kDeviceMemory, current_device, pointer, nullptr});
}

// ---- Copies

ENTRY(cudaMemcpyAsync, char* to, const char* from, size_t bytes, int kind, void* stream) {
  memmove(to, from, bytes);
  return log_copy(to, from, bytes, kind, stream);
}

ENTRY(cudaMemcpy, char* to, const char* from, size_t bytes, int kind) {
  standin_cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return standin_cudaStreamSynchronize(nullptr);
}

ENTRY(cudaMemcpy2DAsync, char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
      size_t height, int kind, void* stream) {
  for (size_t row = 0; row < height; ++row) memmove(to + row * to_pitch, from + row * from_pitch, width);
  return log_copy(to, from, width * height, kind, stream);
}

ENTRY(cudaMemsetAsync, char* to, int value, size_t bytes, void* stream) {
  memset(to, value, bytes);
  log_step(&stream_of(stream), "Memset", R"("nbytes": %zu)", bytes);
  return kOk;
}

ENTRY(cudaMemset, char* to, int value, size_t bytes) { return standin_cudaMemsetAsync(to, value, bytes, {}); }

// ---- Kernels

ENTRY(cudaFuncGetAttributes, char* attributes) {
  memset(attributes, 0, 144);
  write_field<int>(attributes, 24, kThreadsPerBlock);
  write_field<int>(attributes, 28, 32);                  // registers per thread
  write_field<int>(attributes, 32, 10 * kComputeMajor);  // PTX version
  write_field<int>(attributes, 36, 10 * kComputeMajor);  // binary version
  write_field<int>(attributes, 44, kSharedPerBlock);
  return kOk;
}

ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, void* /*kernel*/, int block_size) {
  return answer(blocks, kThreadsPerMultiprocessor / block_size);
}
SAME_AS(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
        cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags);

// The interpreter's registers leave room for one block.
ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks) { return answer(blocks, 1); }

ENTRY(cuModuleLoadData, uintptr_t* module, const char* image) {
  constexpr int kInvalidImage = 200;
  if (memcmp(image, "\177ELF", 4) != 0) return kInvalidImage;
  return current_context ? answer(module, current_context) : kInvalidContext;
}

ENTRY(cuModuleGetFunction, uintptr_t* function, uintptr_t module) { return answer(function, module); }

// kernel<<<...>>>() compiles to a push, a pop and a launch.
ENTRY(__cudaPushCallConfiguration, Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  return answer(&pending_launch, LaunchConfiguration{grid, block, shared_bytes, stream});
}

ENTRY(__cudaPopCallConfiguration, Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pending_launch.grid;
  *block = pending_launch.block;
  *shared_bytes = pending_launch.shared_bytes;
  *stream = pending_launch.stream;
  return kOk;
}

ENTRY(cudaLaunchKernel, uintptr_t kernel, Dim3 grid, Dim3 block, void** /*arguments*/, size_t shared_bytes,
      void* handle) {
  Stream& stream = stream_of(handle);
  if (const char* problem = launch_problem(grid, block, shared_bytes, stream)) {
    log_step(&stream, "BadLaunch", R"("address": %zu, "grid": [%u,%u,%u], "block": [%u,%u,%u], "why": "%s")",
             kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, problem);
    return last_error = kInvalidConfiguration;
  }
  log_step(&stream, "Launch", R"("address": %zu, "grid": [%u,%u,%u], "block": [%u,%u,%u])", kernel, grid.x,
           grid.y, grid.z, block.x, block.y, block.z);
  return kOk;
}

// A real kernel's failure is reported by some later call. Here this one reports it.
ENTRY(cuLaunchKernel, uintptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
      unsigned y, unsigned z, unsigned shared_bytes, void* stream, void** arguments) {
  if (function != kFirstContext + current_device) return kInvalidHandle;
  if (state.launches_without_memory > 0) {
    --state.launches_without_memory;
    return kOutOfMemory;
  }
  int status = standin_cudaLaunchKernel(0, {grid_x, grid_y, grid_z}, {x, y, z}, arguments, shared_bytes, stream);
  if (status != kOk) return status;
  return !state.interpreter || state.interpreter(grid_x, arguments) ? kOk : kLaunchFailed;
}

// CUDA 13 first trades the kernel's address for a handle. Here the handle is the address.
ENTRY(__cudaGetKernel, uintptr_t* handle, uintptr_t kernel) { return answer(handle, kernel); }
SAME_AS(cudaLaunchKernel, __cudaLaunchKernel);

// ---- nvJPEG accepts every image and decodes none. It shows which images nvImageCodec chooses to send it.
// Its other functions, which set things up, are redirected to control_return_ok.

ENTRY(nvjpegGetProperty, int part, int* value) { return answer(value, state.nvjpeg_version.at(part)); }
ENTRY(nvjpegCreateEx, int, void*, void*, unsigned, void** handle) { return answer(handle, &state); }
SAME_AS(nvjpegCreateEx, nvjpegCreateExV2);

ENTRY(nvjpegGetHardwareDecoderInfo, void*, unsigned* engines, unsigned* cores_per_engine) {
  *engines = 1;
  *cores_per_engine = 5;
  return kOk;
}

ENTRY(nvjpegJpegStreamGetJpegEncoding, void*, int* encoding) { return answer(encoding, /*baseline*/ 0xc0); }
ENTRY(nvjpegDecodeBatchedSupported, void*, void*, int* refused) { return answer(refused, 0); }
ENTRY(nvjpegDecodeBatchedSupportedEx, void*, void*, void*, int* refused) { return answer(refused, 0); }
SAME_AS(nvjpegDecodeBatchedSupportedEx, nvjpegDecoderJpegSupported);
ENTRY(nvjpegDecodeBatchedInitialize, void*, void*, int images) { return answer(&nvjpeg_batch_size, images); }

ENTRY(nvjpegDecodeBatched, void*, void*, void*, void*, void*, void* stream) {
  return log_nvjpeg_decode("nvjpegDecodeBatched", nvjpeg_batch_size, stream);
}

ENTRY(nvjpegDecodeBatchedEx, void*, void*, void*, void*, void*, void*, void* stream) {
  return log_nvjpeg_decode("nvjpegDecodeBatchedEx", nvjpeg_batch_size, stream);
}

ENTRY(nvjpegDecodeJpegDevice, void*, void*, void*, void*, void* stream) {
  return log_nvjpeg_decode("nvjpegDecodeJpegDevice", 1, stream);
}
