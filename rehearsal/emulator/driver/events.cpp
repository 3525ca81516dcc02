// An event stays set until a waiter has seen it. For several waiters, the event also has an age,
// which rises each time it is set, and each waiter says which age it last saw. ROCr needs both.
#include <condition_variable>

#include "driver/driver.h"

namespace gpu {
namespace {

struct Event {
  u64 age = 1;
  bool unseen = false;
};

struct Events {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Event> by_id = {{}};  // No event has the id 0.
};
Events& events = *new Events;  // Never destroyed: ROCr's threads still wait as the process exits.

}  // namespace

u32 create_event() {
  const std::lock_guard held(events.mutex);
  events.by_id.emplace_back();
  return events.by_id.size() - 1;
}

void set_event(u32 id) {
  const std::lock_guard held(events.mutex);
  Event& event = events.by_id.at(id);
  event = {.age = event.age + 1, .unseen = true};
  events.changed.notify_all();
}

void wait_for_events(kfd_ioctl_wait_events_args& arguments) {
  const std::span awaited(reinterpret_cast<kfd_event_data*>(arguments.events_ptr),
                          arguments.num_events);
  const auto was_set = [](const kfd_event_data& wait) {
    const Event& event = events.by_id.at(wait.event_id);
    const u64 seen = wait.signal_event_data.last_event_age;
    return event.unseen || (seen && seen != event.age);
  };
  std::unique_lock held(events.mutex);
  const bool woken =
      events.changed.wait_for(held, std::chrono::milliseconds(arguments.timeout), [&] {
        return arguments.wait_for_all ? std::ranges::all_of(awaited, was_set)
                                      : std::ranges::any_of(awaited, was_set);
      });
  for (kfd_event_data& wait : awaited) {
    if (!woken || !was_set(wait)) continue;
    Event& event = events.by_id[wait.event_id];
    event.unseen = false;
    if (auto& seen = wait.signal_event_data.last_event_age) seen = event.age;
  }
  arguments.wait_result = woken ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
}

}  // namespace gpu
