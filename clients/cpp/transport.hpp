// The client's connection. It is not for programs, which include external_env.hpp.
#pragma once

#include <curl/curl.h>

#include <atomic>

#include "external_env.hpp"

namespace external_env::detail {

using Clock = std::chrono::steady_clock;

std::string random_id();
/// Returns a reply, or an outcome, that holds this error.
Json failure(const std::string& code, const std::string& message);

/// One thread at a time may call `attempt`. Any thread may use the atomic members.
class Transport {
 public:
  explicit Transport(Options options);

  /// Makes one try, and returns the reply. If there is none, `problem` says why, and the same
  /// calls must be sent again with the same `seq`, which makes them count once.
  std::optional<Json> attempt(const std::string& calls, std::uint64_t seq, std::string& problem);

  /// When the server last showed a sign of life.
  std::atomic<Clock::time_point> heard_at{};
  /// A reward below this size is sure to be accepted. It is 0 if the server has many agents.
  std::atomic<double> safe_reward{0};
  std::atomic<bool> is_closed{false};

 private:
  std::optional<Json> send(const char* route, const std::string* body, std::string& problem);
  std::optional<Json> send_direct(const std::string& body, std::string& problem);
  std::optional<Json> exchange(const char* prefix, const std::string& body);
  void note_welcome(const Json& welcome);

  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{nullptr, curl_easy_cleanup};
  /// The protocol's binary connection, with JSON in it. It is faster than HTTP.
  decltype(curl_) direct_{nullptr, curl_easy_cleanup};
  std::string first_address_, address_, name_ = random_id(), received_;
  Json hello_;
  std::chrono::milliseconds silence_;
  bool is_greeted_ = false, is_direct_ = false;
};

}  // namespace external_env::detail
