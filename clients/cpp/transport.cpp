#include "transport.hpp"

#include <algorithm>
#include <cstdlib>
#include <random>

namespace external_env::detail {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

size_t receive(char* data, size_t, size_t size, void* text) {
  static_cast<std::string*>(text)->append(data, size);
  return size;
}

int is_aborted(void* is_closed, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return *static_cast<std::atomic<bool>*>(is_closed);
}

/// Returns the address with this host and port, where they are given, and with a slash at its end.
std::string rewritten(const std::string& address, const std::string& host,
                      const std::string& port) {
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  auto set = [&](CURLUPart part, const std::string& text) {
    return text.empty() || curl_url_set(url.get(), part, text.c_str(), 0) == CURLUE_OK;
  };
  const std::string whole = address.find("://") == address.npos ? "http://" + address : address;
  const bool is_http = whole.rfind("http://", 0) == 0 || whole.rfind("https://", 0) == 0;
  char* text = nullptr;
  if (!is_http || !set(CURLUPART_URL, whole) || !set(CURLUPART_HOST, host) ||
      !set(CURLUPART_PORT, port) || curl_url_get(url.get(), CURLUPART_URL, &text, 0)) {
    throw ConfigurationError("configuration", "The address is '" + address +
                                                  "'. Pass one like 'http://127.0.0.1:9900'.");
  }
  std::string result = text;
  curl_free(text);
  return result.back() == '/' ? result : result + '/';
}

}  // namespace

std::string random_id() {
  std::random_device source;
  std::string id;
  while (id.size() < 32) {
    for (auto bits = source(), left = 8u; left--; bits >>= 4) id += "0123456789abcdef"[bits & 15];
  }
  return id;
}

Json failure(const std::string& code, const std::string& message) {
  return {{"error", {{"code", code}, {"message", message}}}};
}

Transport::Transport(Options options) {
  if (options.address.empty()) {
    options.address = variable("EXTERNAL_ENV_ADDRESS");
    if (options.token.empty()) options.token = variable("EXTERNAL_ENV_TOKEN");
  }
  if (options.address.empty()) {
    throw ConfigurationError("configuration",
                             "There is no address. Pass one, set EXTERNAL_ENV_ADDRESS, or have "
                             "external-env start this program with --command.");
  }
  if (options.token.find_first_of("\r\n") != options.token.npos) {
    throw ConfigurationError("configuration", "The token has a line break. Remove that.");
  }
  static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  curl_.reset(initialised == CURLE_OK ? curl_easy_init() : nullptr);
  if (!curl_) throw ConfigurationError("configuration", "libcurl cannot be initialised.");
  address_ = first_address_ = rewritten(options.address, "", "");
  const std::string bearer = "Authorization: Bearer " + options.token;
  for (const char* line :
       {"Content-Type: application/json", "Expect:", "Accept:", bearer.c_str()}) {
    headers_.reset(curl_slist_append(headers_.release(), line));
  }
  const double third = options.retry_timeout.count() / 3;
  const long silence_ms = static_cast<long>(1000 * std::clamp(third ? third : 10.0, 0.5, 10.0));
  CURL* curl = curl_.get();
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_.get());
  curl_easy_setopt(curl, CURLOPT_PROXY, "");  // A proxy for the web must not get the token.
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, silence_ms);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &received_);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_aborted);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &is_closed);
  if (!options.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, options.ca_file.c_str());
}

std::optional<Json> Transport::attempt(const std::string& calls, std::uint64_t seq,
                                       std::string& problem) {
  if (!is_greeted_) {
    const std::string nothing = "{}";
    auto welcome = send("v1/hello", &nothing, problem);
    if (!welcome || welcome->contains("error")) return welcome;
    note_welcome(*welcome);
  }
  const std::string body = R"({"client":")" + name_ + R"(","seq":)" + std::to_string(seq) +
                           R"(,"calls":[)" + calls + "]}";
  return send("v1/calls", &body, problem);
}

void Transport::note_welcome(const Json& welcome) {
  // With several runners, the first one says which to use.
  if (const Json place = welcome.value("use_instead", Json()); place.is_array()) {
    address_ = rewritten(first_address_, place.at(0), place.at(1).dump());
  }
  const bool is_alone = welcome.contains("spaces") && !welcome["spaces"].contains("agents");
  safe_reward = is_alone ? welcome.value(Json::json_pointer("/limits/magnitude"), 0.0) : 0.0;
  is_greeted_ = true;
}

std::optional<Json> Transport::send(const char* route, const std::string* body,
                                    std::string& problem) {
  CURL* curl = curl_.get();
  received_.clear();
  curl_easy_setopt(curl, CURLOPT_URL, (address_ + route).c_str());
  if (body) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body->size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->data());
  } else {
    curl_easy_setopt(curl, CURLOPT_HTTPGET, 1L);
  }
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    problem = address_ + ": " + curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      return failure("configuration", "The server's certificate is not trusted at " + problem);
    }
    if (code == CURLE_COULDNT_CONNECT) address_ = first_address_;  // Its runner may be gone.
    // A server that is silent but answers a health check is only busy.
    if (code == CURLE_OPERATION_TIMEDOUT && body) send("healthz", nullptr, problem);
    return {};
  }
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  curl_off_t length = -1;
  curl_easy_getinfo(curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
  if (received_.empty() && length != 0) {  // libcurl takes half a header for a whole reply.
    problem = address_ + ": the reply was cut off";
    return {};
  }
  Json reply = Json::parse(received_, nullptr, false);
  const auto error = reply.find("error");
  const bool is_refusal =
      error != reply.end() && error->contains("code") && error->contains("message");
  if (is_refusal || (status == 200 && reply.is_object() && error == reply.end())) {
    heard_at = Clock::now();
    return reply;
  }
  problem = address_ + " answered with " + std::to_string(status);
  if (status >= 502 && status <= 504) return {};  // A proxy cannot reach the server.
  return failure("configuration",
                 problem + ", but not with the PolicyServer protocol. Check the address.");
}

}  // namespace external_env::detail
