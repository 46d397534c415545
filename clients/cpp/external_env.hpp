// A client for external-env's policy server.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace external_env {

/// A number for a Discrete space, nested arrays for a Box, an object for a Dict and an array for
/// a Tuple. With many agents, an object by agent id. Standard containers convert by themselves.
using Json = nlohmann::json;
using Seconds = std::chrono::duration<double>;

/// The base of all errors. `code` is the server's, such as "invalid_observation".
struct Error : std::runtime_error {
  Error(std::string code, const std::string& message)
      : std::runtime_error(message), code(std::move(code)) {}
  std::string code;
};
/// The call was refused, and changed nothing.
struct InvalidCall : Error { using Error::Error; };
/// The episode is not open, as after a restart of the server. Start another.
struct UnknownEpisode : InvalidCall { using InvalidCall::InvalidCall; };
struct ConfigurationError : Error { using Error::Error; };
struct Unauthorized : ConfigurationError { using ConfigurationError::ConfigurationError; };
/// No action came in time. The episode is unchanged, so you can act yourself and log that.
struct ActionTimeout : Error { using Error::Error; };
/// The server showed no sign of life for `retry_timeout`. The episodes of the call have ended.
struct ServerUnreachable : Error { using Error::Error; };
struct EnvClosed : Error { using Error::Error; };

struct Options {
  /// Without an address, the client reads EXTERNAL_ENV_ADDRESS and EXTERNAL_ENV_TOKEN.
  std::string address;
  std::string token;
  /// A certificate to trust, for an https address.
  std::string ca_file;
  /// The longest that any call takes. A request for an action then throws ActionTimeout. Any
  /// other call returns, and is delivered in the background.
  std::optional<Seconds> timeout;
  /// How long a call without a timeout waits for a silent server. A busy one is waited for.
  Seconds retry_timeout{60};
  /// Hears the server's warnings, and of steps that are lost. It must not call the client, and it
  /// may run on another thread. By default, warnings go to the standard error stream.
  std::function<void(const std::string&)> on_warning;
};

/// What may come with a reward. With many agents, all but `step` are objects by agent id.
struct Returns {
  Json info;
  /// Credits this action of the episode, counted from 0, instead of the latest.
  std::optional<std::int64_t> step;
  Json done;
  Json truncated;
};

/// The calls of an external env. Each counts once, however often the connection is lost.
///
/// Any thread may use a client, but it makes one request at a time. To share a forward pass
/// between episodes, use `get_actions`, or give each thread a client.
class PolicyClient {
 public:
  /// It connects with its first call.
  explicit PolicyClient(Options options = {});
  /// Calls `close`.
  ~PolicyClient();

  /// Opens an episode and returns its id, which is a new one unless you pass yours.
  std::string start_episode(std::string episode_id = "", bool training_enabled = true);

  /// Returns the policy's action, which you must then execute. `timeout` replaces the client's.
  Json get_action(const std::string& episode_id, const Json& observation,
                  std::optional<Seconds> timeout = {});

  /// Does the same, but logs and returns `fallback` if no action comes in time.
  Json get_action_or(const std::string& episode_id, const Json& observation, const Json& fallback,
                     std::optional<Seconds> timeout = {});

  /// Returns an action for each episode, in their order, from one forward pass.
  std::vector<Json> get_actions(const std::vector<std::string>& episode_ids,
                                const std::vector<Json>& observations,
                                std::optional<Seconds> timeout = {});

  /// Reports an action that you chose, with the logarithm of its probability if you know that.
  void log_action(const std::string& episode_id, const Json& observation, const Json& action,
                  const Json& action_logp = nullptr);

  /// Adds a reward to the latest action. A plain number is sent along with the next call.
  void log_returns(const std::string& episode_id, const Json& reward, const Returns& more = {});

  /// Pass `truncated` if the episode was cut off, as by a time limit, and could have gone on.
  void end_episode(const std::string& episode_id, const Json& observation, bool truncated = false);

  /// Ends an episode as truncated and without its last action, if it is open.
  void abandon_episode(const std::string& episode_id);

  /// Delivers what is left, and abandons the open episodes. It gives up once nothing has got
  /// through for `timeout`, or else for `retry_timeout`, but allows at least a second.
  void close();

 private:
  class Outbox;
  std::unique_ptr<Outbox> outbox_;
};

}  // namespace external_env
