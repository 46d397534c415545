#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "transport.hpp"

namespace external_env {
namespace detail {

struct Call {
  std::string name, text;
  std::vector<std::string> episodes;
  /// A call that needs no answer and cannot be refused waits, to go along with the next one.
  bool rides_along = false;
  bool is_awaited = false, is_done = false;
  Json outcome;
};

}  // namespace detail

namespace {

using detail::Call;
using detail::Clock;
using Lock = std::unique_lock<std::mutex>;

constexpr size_t kMostCallsInRequest = 1000, kMostBacklog = 200'000;
constexpr Seconds kLeastClosing{1}, kLongestPause{0.25}, kNoLimit{1e8};

std::shared_ptr<Call> make_call(const char* name, std::vector<std::string> episodes, Json fields) {
  auto call = std::make_shared<Call>();
  fields["call"] = call->name = name;
  if (call->name != "get_actions") fields["episode_id"] = episodes.at(0);
  call->text = fields.dump(-1, ' ', false, Json::error_handler_t::replace);
  call->episodes = std::move(episodes);
  return call;
}

std::shared_ptr<Call> rider(const char* name, const std::string& episode, Json fields = {}) {
  auto call = make_call(name, {episode}, std::move(fields));
  call->rides_along = true;
  return call;
}

bool is_gone(const std::string& code) {
  return code == "unknown_episode" || code == "episode_ended";
}

[[noreturn]] void throw_error(const std::string& code, const std::string& message) {
  static const std::set<std::string> refusals = {"duplicate_episode", "episode_busy",
                                                 "too_many_episodes", "step_gone",
                                                 "unknown_agent",     "bad_request"};
  if (is_gone(code)) throw UnknownEpisode(code, message);
  if (code.rfind("invalid_", 0) == 0 || refusals.count(code)) throw InvalidCall(code, message);
  if (code == "unauthorized") throw Unauthorized(code, message);
  if (code == "configuration") throw ConfigurationError(code, message);
  if (code == "action_timeout") throw ActionTimeout(code, message);
  if (code == "server_unreachable") throw ServerUnreachable(code, message);
  if (code == "env_closed") throw EnvClosed(code, message);
  throw Error(code, message);
}

/// JSON has no NaN and no infinity, and the null in their place could pass for a missing value.
void require_finite(const Json& value, const char* code, const char* what, const std::string& id) {
  for (const Json& each : value) {  // A number is a range of one.
    if (each.is_number_float() && !std::isfinite(each.get<double>())) {
      throw InvalidCall(code, std::string(what) + " in episode '" + id +
                                  "' is NaN or infinite. The episode is unchanged.");
    }
  }
}

Clock::time_point after(Seconds wait, Clock::time_point start = Clock::now()) {
  return start + std::chrono::duration_cast<Clock::duration>(std::min(wait, kNoLimit));
}

}  // namespace

/// Sends the calls in order. A caller without a deadline does that on its own thread, which is
/// faster. For the others there is a background thread, so that they can stop waiting.
class PolicyClient::Outbox {
 public:
  explicit Outbox(Options options) : transport(options), options_(std::move(options)) {
    if (!(options_.timeout.value_or(kNoLimit).count() > 0 && options_.retry_timeout.count() >= 0)) {
      throw ConfigurationError("configuration", "A timeout is not above 0. Pass seconds.");
    }
  }

  /// The server stores a provisional action only once it hears that the action has arrived.
  Json ask(const char* name, std::vector<std::string> ids, Json fields,
           std::optional<Seconds> wait) {
    if (wait && !(wait->count() > 0)) throw InvalidCall("invalid_call", "timeout is not above 0.");
    wait = wait ? wait : options_.timeout;
    if (wait) fields["provisional"] = true;
    auto call = make_call(name, std::move(ids), std::move(fields));
    Lock lock(mutex_);
    if (!deliver(lock, call, wait)) {
      if (!queue_.empty() && queue_.back() == call) queue_.pop_back();
      throw ActionTimeout("action_timeout", "No action came in time. The episode is unchanged.");
    }
    for (const auto& id : call->episodes) {
      if (wait) queue_.push_back(rider("confirm_action", id));
    }
    return std::move(call->outcome["result"]);
  }

  void tell(const char* name, const std::string& id, Json fields, bool may_ride = false) {
    auto call = make_call(name, {id}, std::move(fields));
    Lock lock(mutex_);
    if (queue_.size() >= kMostBacklog) {
      throw ActionTimeout("action_timeout", "The client's backlog is full. Nothing has changed.");
    }
    if (may_ride && open_.count(id) && !is_closing_ && queue_.size() < kMostCallsInRequest) {
      call->rides_along = true;
      return queue_.push_back(call);
    }
    if (call->name == "start_episode") open_.insert(id);
    // Behind calls that are late already, it would only be late too.
    deliver(lock, call, is_behind_ ? Seconds(0) : options_.timeout);
  }

  void close() {
    Lock lock(mutex_);
    if (std::exchange(is_closing_, true)) return;
    const Seconds limit =
        is_behind_ ? options_.timeout.value_or(options_.retry_timeout) : Seconds(0);
    for (const auto& id : open_) queue_.push_back(make_call("abandon_episode", {id}, {}));
    for (bool is_moving = true; is_moving && has_work();) {
      wake_worker();
      is_moving = changed_.wait_until(lock, after(std::max(limit, kLeastClosing)),
                                      [&, before = num_replies_] { return num_replies_ > before; });
    }
    if (is_behind_) warn("The client was closed before the server had all its steps.");
    transport.is_closed = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return !is_sending_; });
    lock.unlock();
    if (worker_.joinable()) worker_.join();
  }

  detail::Transport transport;

 private:
  /// Returns false at the deadline. The call then stays in the queue.
  bool deliver(Lock& lock, const std::shared_ptr<Call>& call, std::optional<Seconds> wait) {
    const auto started = Clock::now();
    if (!is_closing_) queue_.push_back(call);
    call->is_awaited = true;
    if (wait && !is_closing_) {
      wake_worker();
      changed_.wait_until(lock, after(*wait), [&] { return call->is_done || transport.is_closed; });
    }
    while (!wait && !call->is_done && !is_closing_) {
      is_sending_ ? (void)changed_.wait_for(lock, kLongestPause) : send_next(lock);
      const auto heard_at = std::max(started, transport.heard_at.load());
      if (!call->is_done && !problem_.empty() &&
          Clock::now() > after(options_.retry_timeout, heard_at)) {
        call->is_awaited = false;
        for (const auto& id : call->episodes) queue_.push_back(rider("abandon_episode", id));
        for (const auto& id : call->episodes) open_.erase(id);
        throw ServerUnreachable("server_unreachable", "No server answers at " + problem_);
      }
    }
    call->is_awaited = false;
    if (!call->is_done && is_closing_) throw EnvClosed("env_closed", "The client was closed.");
    is_behind_ |= !call->is_done;
    if (auto error = call->outcome.find("error"); error != call->outcome.end()) {
      throw_error(error->at("code"), error->at("message"));
    }
    return call->is_done;
  }

  bool has_work() const {
    return !request_.empty() ||
           std::any_of(queue_.begin(), queue_.end(), [](auto& call) { return !call->rides_along; });
  }

  void wake_worker() {
    changed_.notify_all();
    if (worker_.joinable()) return;
    worker_ = std::thread([this] {
      for (Lock lock(mutex_); !transport.is_closed;) {
        !is_sending_&& has_work() ? send_next(lock) : changed_.wait(lock);
      }
    });
  }

  /// Makes one try. A request ends with its first call that can be refused, so that nothing is
  /// stored after a gap, and so that a restarted server cannot store a repeated request's steps.
  void send_next(Lock& lock) {
    if (request_.empty()) {
      ++seq_;
      do {
        request_.push_back(queue_.front());
        queue_.pop_front();
      } while (request_.back()->rides_along && !queue_.empty() &&
               request_.size() < kMostCallsInRequest);
    }
    std::string calls, problem;
    for (const auto& call : request_) calls.append(calls.empty() ? "" : ",").append(call->text);
    is_sending_ = true;
    lock.unlock();
    std::optional<Json> reply;
    try {
      reply = transport.attempt(calls, seq_, problem);
    } catch (const std::exception& error) {
      reply = detail::failure("configuration", std::string("The reply is wrong: ") + error.what());
    }
    if (!reply) std::this_thread::sleep_for(pause_);
    pause_ = reply ? Seconds(0) : std::min(2 * pause_ + Seconds(0.005), kLongestPause);
    lock.lock();
    is_sending_ = false;
    problem_ = problem;
    if (reply) settle(*reply);
    changed_.notify_all();
  }

  void settle(Json& reply) {
    auto calls = std::exchange(request_, {});
    Json& outcomes = reply["outcomes"];
    if (!outcomes.is_array() || outcomes.size() != calls.size()) {
      // No call was made. Those that rode along are not to blame, and go with the next.
      queue_.insert(queue_.begin(), calls.begin(), calls.end() - 1);
      calls.erase(calls.begin(), calls.end() - 1);
      const Json wrong = detail::failure("configuration", "The reply is not a PolicyServer's.");
      outcomes = Json::array({Json{{"error", reply.value("error", wrong["error"])}}});
    }
    for (size_t i = 0; i < calls.size(); ++i) note_outcome(*calls[i], std::move(outcomes[i]));
    is_behind_ = is_behind_ && has_work();
    ++num_replies_;
  }

  void note_outcome(Call& call, Json outcome) {
    call.outcome = std::move(outcome);
    call.is_done = true;
    if (call.outcome.contains("warning")) warn(call.outcome["warning"]);
    const bool is_start = call.name == "start_episode";
    if (!call.outcome.contains("error")) {
      if (is_start) open_.insert(call.episodes[0]);
      if (call.name == "end_episode" || call.name == "abandon_episode")
        open_.erase(call.episodes[0]);
      return;
    }
    const Json& error = call.outcome["error"];
    const std::string code = error.at("code");
    const std::string id =
        call.episodes.size() == 1 ? call.episodes[0] : error.value("episode_id", "");
    const bool is_question = call.name.rfind("get_action", 0) == 0;
    if (!call.is_awaited && !is_question && call.name != "abandon_episode") {
      // Nobody can mend this call, so the episode must not go on without it.
      if (!is_gone(code)) queue_.push_front(rider("abandon_episode", id));
      if (open_.erase(id))
        warn("Steps of the episode '" + id + "' are lost: " + error.value("message", ""));
    } else if (is_gone(code) || (is_start && code != "duplicate_episode")) {
      open_.erase(id);
    }
  }

  void warn(const std::string& text) {
    if (options_.on_warning) return options_.on_warning(text);
    if (++num_warnings_ <= 20) std::cerr << "external-env: " << text << std::endl;
  }

  const Options options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread worker_;
  std::deque<std::shared_ptr<Call>> queue_;
  /// The calls that have been sent with `seq_`, and have no reply yet.
  std::vector<std::shared_ptr<Call>> request_;
  std::set<std::string> open_;
  std::string problem_;
  Seconds pause_{0};
  std::uint64_t seq_ = 0, num_replies_ = 0, num_warnings_ = 0;
  bool is_sending_ = false, is_behind_ = false, is_closing_ = false;
};

PolicyClient::PolicyClient(Options options)
    : outbox_(std::make_unique<Outbox>(std::move(options))) {}

PolicyClient::~PolicyClient() { close(); }

std::string PolicyClient::start_episode(std::string episode_id, bool training_enabled) {
  if (episode_id.empty()) episode_id = detail::random_id();
  outbox_->tell("start_episode", episode_id, {{"training_enabled", training_enabled}});
  return episode_id;
}

Json PolicyClient::get_action(const std::string& episode_id, const Json& observation,
                              std::optional<Seconds> timeout) {
  return outbox_->ask("get_action", {episode_id}, {{"observation", observation}}, timeout);
}

Json PolicyClient::get_action_or(const std::string& episode_id, const Json& observation,
                                 const Json& fallback, std::optional<Seconds> timeout) {
  try {
    return get_action(episode_id, observation, timeout);
  } catch (const ActionTimeout&) {
    log_action(episode_id, observation, fallback);
    return fallback;
  }
}

std::vector<Json> PolicyClient::get_actions(const std::vector<std::string>& episode_ids,
                                            const std::vector<Json>& observations,
                                            std::optional<Seconds> timeout) {
  const Json fields = {{"episode_ids", episode_ids}, {"observations", observations}};
  return outbox_->ask("get_actions", episode_ids, fields, timeout).get<std::vector<Json>>();
}

void PolicyClient::log_action(const std::string& episode_id, const Json& observation,
                              const Json& action, const Json& action_logp) {
  require_finite(action_logp, "invalid_action", "log_action: action_logp", episode_id);
  outbox_->tell("log_action", episode_id,
                {{"observation", observation}, {"action", action}, {"action_logp", action_logp}});
}

void PolicyClient::log_returns(const std::string& episode_id, const Json& reward,
                               const Returns& more) {
  require_finite(reward, "invalid_reward", "log_returns: the reward", episode_id);
  Json fields = {{"reward", reward}};
  if (!more.info.is_null()) fields["info"] = more.info;
  if (more.step) fields["step"] = *more.step;
  if (!more.done.is_null()) fields["multiagent_done_dict"] = more.done;
  if (!more.truncated.is_null()) fields["truncated_dict"] = more.truncated;
  const bool is_plain = fields.size() == 1 && reward.is_number() &&
                        std::abs(reward.get<double>()) < outbox_->transport.safe_reward;
  outbox_->tell("log_returns", episode_id, std::move(fields), is_plain);
}

void PolicyClient::end_episode(const std::string& episode_id, const Json& observation,
                               bool truncated) {
  outbox_->tell("end_episode", episode_id,
                {{"observation", observation}, {"truncated", truncated}});
}

void PolicyClient::abandon_episode(const std::string& episode_id) {
  outbox_->tell("abandon_episode", episode_id, {});
}

void PolicyClient::close() { outbox_->close(); }

}  // namespace external_env
