// Makes the calls that it reads, one a line. tests/clients/driving.py describes the lines.
#include <cmath>
#include <external_env.hpp>
#include <iostream>

using namespace external_env;

std::optional<Seconds> seconds(const Json& line, const char* name) {
  return line.contains(name) ? std::optional(Seconds(line[name].get<double>())) : std::nullopt;
}

Json make_call(std::unique_ptr<PolicyClient>& client, Json& line) {
  const std::string call = line["call"], id = line.value("episode", "");
  const auto timeout = seconds(line, "timeout_s");
  if (call == "connect") {
    Options options;
    options.address = line.value("address", "");
    options.token = line.value("token", "");
    options.ca_file = line.value("ca_file", "");
    options.timeout = timeout;
    options.retry_timeout = seconds(line, "retry_timeout_s").value_or(options.retry_timeout);
    client = std::make_unique<PolicyClient>(options);
  } else if (call == "start_episode") {
    return client->start_episode(id, line.value("training_enabled", true));
  } else if (call == "get_action") {
    return line.contains("fallback")
               ? client->get_action_or(id, line["observation"], line["fallback"], timeout)
               : client->get_action(id, line["observation"], timeout);
  } else if (call == "get_actions") {
    return client->get_actions(line["episodes"], line["observations"], timeout);
  } else if (call == "log_action") {
    client->log_action(id, line["observation"], line["action"], line["action_logp"]);
  } else if (call == "log_returns") {
    Returns more{line["info"], {}, line["done"], line["truncated"]};
    if (line.contains("step")) more.step = line["step"].get<int>();
    client->log_returns(id, line["reward"], more);
  } else if (call == "end_episode") {
    client->end_episode(id, line["observation"], line.value("truncated", false));
  } else if (call == "play") {
    const auto episode = client->start_episode();
    for (int left = line["steps"]; left--;) {
      client->get_action(episode, line["observation"]);
      client->log_returns(episode, 1.0);
    }
    client->end_episode(episode, line["observation"]);
  } else {
    client->close();
  }
  return nullptr;
}

const char* kind_of(const Error* error) {
  if (dynamic_cast<const UnknownEpisode*>(error)) return "UnknownEpisode";
  if (dynamic_cast<const InvalidCall*>(error)) return "InvalidCall";
  if (dynamic_cast<const Unauthorized*>(error)) return "Unauthorized";
  if (dynamic_cast<const ConfigurationError*>(error)) return "ConfigurationError";
  if (dynamic_cast<const ActionTimeout*>(error)) return "ActionTimeout";
  if (dynamic_cast<const ServerUnreachable*>(error)) return "ServerUnreachable";
  return dynamic_cast<const EnvClosed*>(error) ? "EnvClosed" : "Error";
}

int main() {
  std::unique_ptr<PolicyClient> client;
  const auto with_nan = [](int, Json::parse_event_t, Json& value) {
    if (value == "NaN") value = NAN;
    if (value.is_object() && value.contains("bytes"))
      value = value["bytes"].get<std::vector<std::uint8_t>>();
    return true;
  };
  for (std::string text; std::getline(std::cin, text);) {
    Json line = Json::parse(text, with_nan), answer;
    try {
      answer["result"] = make_call(client, line);
    } catch (const Error& error) {
      answer = {{"kind", kind_of(&error)}, {"code", error.code}, {"message", error.what()}};
    }
    std::cout << answer << std::endl;
  }
}
