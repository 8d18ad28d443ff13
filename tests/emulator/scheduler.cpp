// Schedules the fibers. A thread runs until it must wait, so a missing barrier shows as a wrong result.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

struct Index { unsigned x; };
Index threadIdx, blockIdx, gridDim;

namespace {

constexpr size_t STACK = 64 << 10, MOST_THREADS = 1 << 19, SHARED = 256 << 10;
struct Barrier { unsigned arrived = 0, generation = 0, words[2][32]; };
struct Copy { void* to; const void* from; int bytes; };
struct Fiber {
  std::vector<Copy> copies;
  void* jump[5];
  ucontext_t start;
  bool started, done, arrived[4];
  unsigned waits_for[4], epoch;  // barriers passed
};
struct Touch { unsigned fiber, epoch; };
struct History { Touch write, read, other_read; };

std::vector<Fiber> fibers;
std::vector<Barrier> barriers[4];
std::vector<unsigned char*> shared_ends;  // each is followed by pages that fault
std::vector<History> histories;  // for each byte of shared memory
unsigned sizes[4], current, progress, shared_size;
void* home[5];
void (*body)(const void*);
const void* parameters;
const char* failure;
const size_t* ranges;
int range_count;

// swapcontext makes a system call each time, so it only starts a fiber.
[[gnu::noinline]] void jump_to(void** target) { __builtin_longjmp(target, 1); }
[[gnu::noinline]] void yield() { if (!__builtin_setjmp(fibers[current].jump)) jump_to(home); }
void enter() { body(parameters), fibers[current].done = true, ++progress, jump_to(home); }

[[gnu::noinline]] void resume(Fiber& fiber) {
  static char* stacks = (char*)mmap(0, STACK * MOST_THREADS, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static std::vector<ucontext_t> blank(1);
  static int captured = getcontext(&blank[0]);
  if (__builtin_setjmp(home)) return;
  if (fiber.started) jump_to(fiber.jump);
  fiber.started = true, fiber.start = blank[captured];
  fiber.start.uc_stack = {stacks + STACK * current, 0, STACK};
  makecontext(&fiber.start, enter, 0);
  setcontext(&fiber.start);
}

void add_shared_memory() {
  auto* pages = (unsigned char*)mmap(0, 2 * SHARED, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages, SHARED, PROT_READ | PROT_WRITE);
  shared_ends.push_back(pages + SHARED);
}

// Two threads of a block race if they touch a byte between the same two barriers, and one writes.
void touch(const void* at, size_t bytes, bool writes) {
  const unsigned block = current / sizes[1];
  const size_t first = (const unsigned char*)at - (shared_ends[block] - shared_size);
  const Touch now = {current, fibers[current].epoch};
  auto races = [&](Touch before) { return before.epoch == now.epoch && before.fiber != now.fiber; };
  for (size_t i = first; i < shared_size && i < first + bytes; ++i) {
    History& history = histories[block * shared_size + i];
    if (races(history.write) || (writes && (races(history.read) || races(history.other_read))))
      failure = failure ? failure : "race in shared memory";
    if (!writes && history.read.fiber != current) history.other_read = history.read;
    (writes ? history.write : history.read) = now;
  }
}

}  // namespace

extern "C" {

// The kernels are compiled with -fsanitize=thread, and linked to these in place of its library.
#define HOOKS(bytes)                                             \
  void __tsan_read##bytes(void* at) { touch(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { touch(at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { touch(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { touch(at, bytes, true); }
void __tsan_init() {}

void emulator_fail(const char* why) { failure = failure ? failure : why; }

void emulator_sync(int level, bool arrive, bool wait) {
  if (!sizes[level]) return emulator_fail("a grid barrier needs a cooperative launch");
  Barrier& barrier = barriers[level][current / sizes[level]];
  unsigned& mine = fibers[current].waits_for[level];
  if (fibers[current].arrived[level] == arrive) emulator_fail("arrivals at a barrier and waits for it must take turns");
  fibers[current].arrived[level] = !wait;
  if (arrive) {
    mine = barrier.generation + 1, ++progress;
    if (++barrier.arrived == sizes[level]) barrier.arrived = 0, ++barrier.generation;
  }
  while (wait && barrier.generation < mine) yield();
  fibers[current].epoch += wait && level > 0;
}

unsigned emulator_shuffle(unsigned word, unsigned lane) {
  Barrier& warp = barriers[0][current / 32];
  unsigned* words = warp.words[warp.generation % 2];
  words[current % 32] = word;
  emulator_sync(0, true, true);
  return words[lane];
}

// A copy spoils its target at once, and lands as late as it may.
void emulator_copy(void* to, const void* from, int bytes) {
  if (bytes) memset(to, 0xff, bytes);
  fibers[current].copies.push_back({to, from, bytes});
}

void emulator_await(int pending) {
  std::vector<Copy>& copies = fibers[current].copies;
  size_t due = copies.size();
  while (due > 0 && (copies[due - 1].bytes || pending-- > 0)) --due;
  for (size_t i = 0; i < due; ++i) if (copies[i].bytes) memcpy(copies[i].to, copies[i].from, copies[i].bytes);
  copies.erase(copies.begin(), copies.begin() + due);
}

unsigned char* emulator_shared(int rank) {
  return shared_ends[rank < 0 ? current / sizes[1] : current / sizes[2] * (sizes[2] / sizes[1]) + rank] - shared_size;
}

void emulator_check(const void* at, int bytes) {
  bool inside = false;
  for (int i = 0; i < range_count; ++i) inside |= ranges[2 * i] <= (size_t)at && (size_t)at + bytes <= ranges[2 * i + 1];
  if (inside && (size_t)at % bytes == 0) return;
  emulator_fail(inside ? "misaligned access" : "access out of bounds");
  jump_to(home);
}

// `memory` lists the start and end of each tensor. Returns what went wrong, if anything did.
const char* emulator_launch(void (*kernel)(const void*), const void* packed, unsigned blocks, unsigned threads,
                            unsigned cluster, bool cooperative, unsigned shared_bytes, const size_t* memory, int count) {
  const unsigned together = cooperative ? blocks : cluster;
  if (together * threads > MOST_THREADS) return "too many threads at once";
  body = kernel, parameters = packed, failure = nullptr, ranges = memory, range_count = count, gridDim.x = blocks;
  sizes[0] = 32, sizes[1] = threads, sizes[2] = threads * cluster, sizes[3] = cooperative ? threads * blocks : 0;
  fibers.resize(together * threads), shared_size = shared_bytes;
  while (shared_ends.size() < together) add_shared_memory();
  struct sigaction on_fault = {}, previous;
  on_fault.sa_flags = SA_NODEFER;
  on_fault.sa_handler = [](int) { emulator_fail("access past the end of shared memory, or a wild one"), jump_to(home); };
  sigaction(SIGSEGV, &on_fault, &previous);
  for (unsigned first = 0; first < blocks && !failure; first += together) {
    for (Fiber& fiber : fibers) {
      fiber.started = fiber.done = false, fiber.epoch = 1, fiber.copies.clear();
      memset(fiber.arrived, 0, sizeof(fiber.arrived));
    }
    histories.assign(together * shared_size, {});
    for (auto& level : barriers) level.assign(fibers.size() / 32, {});
    for (unsigned i = 0; i < together; ++i) memset(shared_ends[i] - shared_size, 0xff, shared_size);  // NaN, until written
    for (bool running = true; running && !failure;) {
      const unsigned before = progress;
      running = false;
      // One warp goes as far as it can before the next starts, last warp first.
      for (unsigned warp = fibers.size(); warp > 0 && !failure; warp -= 32) {
        for (unsigned seen = progress - 1; seen != progress && !failure;) {
          seen = progress;
          for (current = warp - 32; current < warp && !failure; ++current) {
            if (fibers[current].done) continue;
            running = true, threadIdx.x = current % threads, blockIdx.x = first + current / threads;
            resume(fibers[current]);
          }
        }
      }
      if (running && progress == before) emulator_fail("deadlock");
    }
  }
  sigaction(SIGSEGV, &previous, nullptr);
  return failure;
}

}
