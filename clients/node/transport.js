// Sends requests to external-env's policy server until each is answered, and makes each count once.

import { randomUUID } from "node:crypto";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";

const MAX_CHANNELS = 256;
const GATEWAY_ERRORS = [502, 503, 504];

/** `code` is the server's, such as "invalid_observation", or else "server_unreachable". */
export class PolicyError extends Error {
  constructor({ code, message }) {
    super(message);
    this.name = "PolicyError";
    this.code = code;
  }
}

export class Transport {
  /** What the server has announced, once `connect` has finished. */
  features;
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
    this.#first = new URL(address.includes("://") ? address : `http://${address}`);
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
        this.features = welcome.features ?? [];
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
        if (error.code === "ECONNREFUSED") this.#url = new URL(this.#first);
        if (error.code === "SILENT" && (await this.#send("GET", "healthz").catch(() => false))) {
          heardAt = performance.now();
        } else if (performance.now() - heardAt >= this.#retryTimeoutMs) {
          const message = `No server answers at ${this.#url.host}: ${error.message}`;
          throw new PolicyError({ code: "server_unreachable", message });
        }
        await sleep(pauseMs);
        continue;
      }
      if (reply.error) throw new PolicyError(reply.error);
      return reply;
    }
    throw new PolicyError({ code: "env_closed", message: "The client was closed." });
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

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
