// An event has an age, which rises each time it is set. A waiter says which age it last saw.
#include <condition_variable>

#include "driver/driver.h"

namespace gpu {
namespace {

struct Events {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<u64> ages = {0};  // By id. No event has the id 0.
};
Events& events = *new Events;  // Never destroyed: ROCr's threads still wait as the process exits.

}  // namespace

u32 create_event() {
  const std::lock_guard held(events.mutex);
  events.ages.push_back(1);
  return events.ages.size() - 1;
}

void set_event(u32 id) {
  const std::lock_guard held(events.mutex);
  events.ages.at(id)++;
  events.changed.notify_all();
}

void wait_for_events(kfd_ioctl_wait_events_args& arguments) {
  const std::span awaited(reinterpret_cast<kfd_event_data*>(arguments.events_ptr),
                          arguments.num_events);
  const auto was_set = [](const kfd_event_data& event) {
    const u64 seen = event.signal_event_data.last_event_age;
    return seen && seen != events.ages.at(event.event_id);
  };
  std::unique_lock held(events.mutex);
  const bool woken =
      events.changed.wait_for(held, std::chrono::milliseconds(arguments.timeout), [&] {
        return arguments.wait_for_all ? std::ranges::all_of(awaited, was_set)
                                      : std::ranges::any_of(awaited, was_set);
      });
  for (kfd_event_data& event : awaited) {
    if (was_set(event)) event.signal_event_data.last_event_age = events.ages[event.event_id];
  }
  arguments.wait_result = woken ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
}

}  // namespace gpu
