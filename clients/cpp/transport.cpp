#include "transport.hpp"

#include <algorithm>
#include <cstdlib>
#include <random>

#ifdef _WIN32
#define poll WSAPoll
#else
#include <poll.h>
#endif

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
       {"Content-Type: application/json", "Expect:", "Connection: direct", bearer.c_str()}) {
    headers_.reset(curl_slist_append(headers_.release(), line));
  }
  const double third = options.retry_timeout.count() / 3;
  const long silence_ms = static_cast<long>(1000 * std::clamp(third ? third : 10.0, 0.5, 10.0));
  silence_ = std::chrono::milliseconds(silence_ms);
  hello_ = {{"client", name_}, {"token", options.token}, {"is_placed", true}};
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
  return is_direct_ ? send_direct(body, problem) : send("v1/calls", &body, problem);
}

void Transport::note_welcome(const Json& welcome) {
  // With several runners, the first one says which to use.
  if (const Json place = welcome.value("use_instead", Json()); place.is_array()) {
    address_ = rewritten(first_address_, place.at(0), place.at(1).dump());
  }
  const bool is_alone = welcome.contains("spaces") && !welcome["spaces"].contains("agents");
  safe_reward = is_alone ? welcome.value(Json::json_pointer("/limits/magnitude"), 0.0) : 0.0;
  is_direct_ = welcome.value("is_direct", false);
  is_greeted_ = true;
}

std::optional<Json> Transport::send_direct(const std::string& body, std::string& problem) {
  std::optional<Json> reply;
  if (!direct_) {
    direct_.reset(curl_easy_duphandle(curl_.get()));
    curl_easy_setopt(direct_.get(), CURLOPT_URL, address_.c_str());
    curl_easy_setopt(direct_.get(), CURLOPT_CONNECT_ONLY, 1L);
    if (const CURLcode code = curl_easy_perform(direct_.get()); code != CURLE_OK) {
      problem = address_ + ": " + curl_easy_strerror(code);
      if (code == CURLE_COULDNT_CONNECT) address_ = first_address_;  // Its runner may be gone.
      direct_.reset();
      return {};
    }
    // A server that is only busy answers this, which is the sign of life.
    reply = exchange(
        "\xEE"
        "EXTENV1",
        hello_.dump());
  }
  if (direct_) reply = exchange("", body);
  if (!reply) problem = address_ + ": it has hung up, or is silent";
  return reply;
}

/// Sends a message after its length, and reads the reply. Unless that goes well, it hangs up.
std::optional<Json> Transport::exchange(const char* prefix, const std::string& body) {
  std::string out = prefix;
  for (int shift = 24; shift >= 0; shift -= 8) out += static_cast<char>(body.size() >> shift);
  out += body;
  pollfd waiting{};
  curl_easy_getinfo(direct_.get(), CURLINFO_ACTIVESOCKET, &waiting.fd);
  received_.clear();
  const auto give_up_at = Clock::now() + silence_;
  for (size_t sent = 0, length = 0; received_.size() < 4 + length;) {
    char buffer[16384];
    size_t count = 0;
    const bool is_sending = sent < out.size();
    const CURLcode code = is_sending
                              ? curl_easy_send(direct_.get(), &out[sent], out.size() - sent, &count)
                              : curl_easy_recv(direct_.get(), buffer, sizeof buffer, &count);
    if (code == CURLE_AGAIN && !is_closed && Clock::now() < give_up_at) {
      waiting.events = is_sending ? POLLOUT : POLLIN;
      poll(&waiting, 1, 100);
    } else if (code != CURLE_OK || !count) {
      direct_.reset();
      return {};
    } else if (is_sending) {
      sent += count;
    } else if (received_.append(buffer, count).size() >= 4 && !length) {
      for (int i = 0; i < 4; ++i) length = length << 8 | static_cast<unsigned char>(received_[i]);
      if (received_.rfind("HTTP", 0) == 0) break;
    }
  }
  Json reply = Json::parse(received_.begin() + 4, received_.end(), nullptr, false);
  is_direct_ = reply.is_object();  // If not, there is a proxy after all.
  if (!is_direct_ || reply.contains("error")) direct_.reset();
  if (!is_direct_) return {};
  heard_at = Clock::now();
  return reply;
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
