// What a GPU promises about the order of its work, and a check that a program relies on no more.
//
// Kernels really run at once, on the thread that launches them. But each stream keeps a vector
// clock of the work that it has waited for, and each allocation keeps its latest uses. A use that
// conflicts with one which its stream has not waited for is a race on a GPU, and an error here.
// Only collectives really run later: they are `unfinished` until their own thread has done them.
#include <c10/util/Exception.h>

#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

extern "C" {  // Declared by hand, so that building needs no Python headers.
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace simulation {

constexpr int MAX_GPUS = 16;  // Streams below this number are the GPUs' default streams.

struct Launch {  // The `tick`-th piece of work on a stream.
  int stream;
  long tick;
  auto operator<=>(const Launch&) const = default;
};

struct Clock {
  std::map<int, long> ticks;
  bool covers(Launch launch) const {
    auto found = ticks.find(launch.stream);
    return found != ticks.end() && found->second >= launch.tick;
  }
  void join(const Clock& other) {
    for (auto [stream, tick] : other.ticks) ticks[stream] = std::max(ticks[stream], tick);
  }
};

struct Use {
  const char *begin, *end;
  bool writes;
  Launch launch;
  const char* kernel;
};

struct Block {  // An allocation on a GPU.
  char* data;
  size_t size;
  int stream;
  std::vector<Use> uses;
  std::set<int> recorded;  // The streams that `record_stream` was given.
};

struct Transfer {  // A non-blocking copy to or from pinned memory, which the host has not awaited.
  char* pinned;
  std::vector<char> bytes;
  bool to_host;
  Launch launch;
};

struct State {
  std::mutex mutex;
  std::condition_variable finished;
  std::map<int, Clock> streams;
  std::map<int, int> gpu_of_stream;
  Clock host;
  std::set<Launch> unfinished;
  std::vector<Transfer> transfers;
  std::map<const char*, size_t> pinned;
  std::multimap<std::pair<int, size_t>, Block*> freed_in_use;  // By stream and size.
};
inline State& state = *new State;  // Never destroyed: tensors are freed until the very end.
using Lock = std::unique_lock<std::mutex>;

// Every function below is called with the lock held.

template <class Condition>
void wait_until(Lock& lock, Condition condition) {
  while (!condition()) {
    void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    state.finished.wait(lock, condition);
    lock.unlock();  // A thread that holds the GIL may be waiting for it.
    if (python) PyEval_RestoreThread(python);
    lock.lock();
  }
}

inline Launch launch_on(int stream) {
  Clock& clock = state.streams[stream];
  clock.join(state.host);  // What the host has seen end is before whatever it launches next.
  return {stream, ++clock.ticks[stream]};
}

inline bool has_finished(const Clock& clock) {
  for (Launch launch : state.unfinished)
    if (clock.covers(launch)) return false;
  return true;
}

// The host learns that this work has ended, and so may read what it copied to pinned memory.
inline void observe(const Clock& clock) {
  state.host.join(clock);
  std::erase_if(state.transfers, [](const Transfer& each) {
    if (!state.host.covers(each.launch)) return false;
    if (each.to_host) memcpy(each.pinned, each.bytes.data(), each.bytes.size());
    return true;
  });
}

inline void await(Lock& lock, Clock clock) {
  wait_until(lock, [&] { return has_finished(clock); });
  observe(clock);
}

inline bool conflict(const Use& a, const Use& b) {
  return (a.writes || b.writes) && a.begin < b.end && b.begin < a.end;
}

// Check a use of `block` against the earlier ones, and remember it.
inline void add_use(Block& block, const Use& use) {
  const Clock& clock = state.streams[use.launch.stream];
  for (const Use& old : block.uses)
    TORCH_CHECK(!conflict(old, use) || clock.covers(old.launch), "Missing wait: ", use.kernel,
                use.writes ? " writes" : " reads", " memory on stream ", use.launch.stream,
                " that ", old.kernel, " may still be ", old.writes ? "writing" : "reading",
                " on stream ", old.launch.stream, ".");
  std::erase_if(block.uses, [&](const Use& old) {
    bool replaced = use.begin <= old.begin && old.end <= use.end && (use.writes || !old.writes);
    return !state.unfinished.count(old.launch) &&
           (state.host.covers(old.launch) || (replaced && clock.covers(old.launch)));
  });
  block.uses.push_back(use);
}

// Whether a kernel can really run: no collective has yet to read or write what it touches.
inline bool is_ready(const Block& block, const Use& use) {
  for (const Use& old : block.uses)
    if (conflict(old, use) && old.launch != use.launch && state.unfinished.count(old.launch) &&
        state.streams[use.launch.stream].covers(old.launch))
      return false;
  return true;
}

// Torch's allocator hands a freed block straight back to the stream that allocated it, unless
// `record_stream` has named the others that use it. So do we, and the next use is then a race.
inline bool is_in_use_elsewhere(Block& block) {
  std::erase_if(block.uses, [&](const Use& use) {
    return block.recorded.count(use.launch.stream) || state.host.covers(use.launch) ||
           state.streams[block.stream].covers(use.launch);
  });
  for (Use& use : block.uses) use.kernel = "a user of a tensor freed without record_stream";
  return !block.uses.empty();
}

inline bool is_pinned(const void* data) {
  auto after = state.pinned.upper_bound(static_cast<const char*>(data));
  return after != state.pinned.begin() && (--after, data < after->first + after->second);
}

}  // namespace simulation
