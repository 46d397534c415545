// Sends requests to external-env's policy server until each is answered, and makes each count once.

import { randomUUID } from "node:crypto";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { errorOf } from "./errors.js";

const MAX_CHANNELS = 256;
const GATEWAY_ERRORS = [502, 503, 504];
const UNTRUSTED = /CERT|UNABLE_TO_VERIFY/;

export class Transport {
  #first;
  #url;
  #module;
  #options;
  #retryTimeoutMs;
  #silenceMs;
  #name = randomUUID();
  #idle = Array.from({ length: MAX_CHANNELS }, (_, i) => ({ channel: i, seq: 0 })).reverse();
  #queued = [];
  #connected;
  #isClosed = false;

  constructor(address, { token, ca, retryTimeoutMs }) {
    this.#first = urlOf(address);
    this.#first.pathname = this.#first.pathname.replace(/\/*$/, "/");
    this.#url = new URL(this.#first);
    this.#module = this.#url.protocol === "https:" ? https : http;
    this.#retryTimeoutMs = retryTimeoutMs;
    this.#silenceMs = Math.min(Math.max(retryTimeoutMs / 3 || 10_000, 500), 10_000);
    this.#options = {
      agent: new this.#module.Agent({ keepAlive: true, ca }),
      headers: token ? { Authorization: `Bearer ${token}` } : {},
    };
  }

  /** With several runners, the first one says which to use. */
  connect() {
    return (this.#connected ??= this.#post("v1/hello", {}).then(
      (welcome) => {
        const [host, port] = welcome.use_instead ?? [];
        if (host) this.#url.hostname = host;
        if (port) this.#url.port = port;
      },
      (error) => {
        this.#connected = undefined;
        throw error;
      },
    ));
  }

  /** Makes the calls in order, and resolves to their outcomes. */
  async request(calls) {
    await this.connect();
    const channel = this.#idle.pop() ?? (await new Promise((take) => this.#queued.push(take)));
    channel.seq += 1;
    try {
      return (await this.#post("v1/calls", { client: this.#name, ...channel, calls })).outcomes;
    } finally {
      if (this.#queued.length) this.#queued.shift()(channel);
      else this.#idle.push(channel);
    }
  }

  stopRetrying() {
    this.#retryTimeoutMs = 0;
  }

  close() {
    this.#isClosed = true;
    this.#options.agent.destroy();
  }

  // A server that is silent but answers a health check is only busy, and is waited for.
  async #post(path, message) {
    const body = JSON.stringify(message);
    let heardAt = performance.now();
    for (let pauseMs = 5; !this.#isClosed; pauseMs = Math.min(2 * pauseMs, 250)) {
      let reply;
      try {
        reply = await this.#send("POST", path, body);
      } catch (error) {
        if (UNTRUSTED.test(error.code)) {
          const message = `The server's certificate is not trusted: ${error.message}`;
          throw errorOf({ code: "configuration", message });
        }
        if (error.code === "ECONNREFUSED") this.#url = new URL(this.#first);
        if (error.code === "SILENT" && (await this.#send("GET", "healthz").catch(() => false))) {
          heardAt = performance.now();
        } else if (performance.now() - heardAt >= this.#retryTimeoutMs) {
          const message = `No server answers at ${this.#url.host}: ${error.message}`;
          throw errorOf({ code: "server_unreachable", message });
        }
        await sleep(pauseMs);
        continue;
      }
      if (reply.error) throw errorOf(reply.error);
      return reply;
    }
    throw errorOf({ code: "env_closed", message: "The client was closed." });
  }

  /** Rejects if the request may get through at another try. */
  async #send(method, path, body) {
    const options = { ...this.#options, method };
    const { status, text } = await new Promise((resolve, reject) => {
      const request = this.#module.request(new URL(path, this.#url), options, (reply) => {
        const read = (chunks) => ({ status: reply.statusCode, text: `${Buffer.concat(chunks)}` });
        reply.toArray().then(read).then(resolve, reject);
      });
      const silent = () => Object.assign(new Error("it is silent"), { code: "SILENT" });
      const alarm = setTimeout(() => request.destroy(silent()), this.#silenceMs);
      request.on("error", reject).on("close", () => clearTimeout(alarm)).end(body);
    });
    const reply = parse(text);
    if (typeof reply?.error?.code === "string" || (reply && status === 200)) return reply;
    if (GATEWAY_ERRORS.includes(status)) throw new Error(`a proxy answered with ${status}`);
    const message =
      `${this.#url} answered with ${status}, but not with the PolicyServer protocol. ` +
      "Check the address.";
    return { error: { code: "configuration", message } };
  }
}

function urlOf(address) {
  const whole = address?.includes("://") ? address : `http://${address}`;
  if (address && /^https?:/.test(whole) && URL.canParse(whole)) return new URL(whole);
  const message = address
    ? `The address is '${address}'. Pass one like 'http://127.0.0.1:9900'.`
    : "There is no address. Pass one, set EXTERNAL_ENV_ADDRESS, or have external-env start this " +
      "program with --command.";
  throw errorOf({ code: "configuration", message });
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
