// A client for external-env's policy server, on Node's own modules. docs/protocol.md has the wire.

import { randomUUID } from "node:crypto";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";

/** `code` is the server's, such as "invalid_observation", or else "server_unreachable". */
export class PolicyError extends Error {
  constructor({ code, message }) {
    super(message);
    this.name = "PolicyError";
    this.code = code;
  }
}

/**
 * The calls of an external env. Each counts once, however often the connection is lost.
 * Calls for different episodes may be in progress at the same time.
 */
export class PolicyClient {
  #url;
  #transport;
  #options;
  #retryTimeoutMs;
  #name = randomUUID();
  #idleChannels = [];
  #channelCount = 0;
  #placed;
  #open = new Set();

  /** `ca` is a certificate to trust, for an https address. */
  constructor(address, { token, ca, retryTimeoutMs = 60_000 } = {}) {
    this.#url = new URL(address.includes("://") ? address : `http://${address}`);
    this.#transport = this.#url.protocol === "https:" ? https : http;
    this.#retryTimeoutMs = retryTimeoutMs;
    this.#options = {
      method: "POST",
      agent: new this.#transport.Agent({ keepAlive: true, ca }),
      headers: token ? { Authorization: `Bearer ${token}` } : {},
    };
  }

  async startEpisode({ episodeId, trainingEnabled = true } = {}) {
    const fields = { episode_id: episodeId, training_enabled: trainingEnabled };
    const id = await this.#call("start_episode", fields);
    this.#open.add(id);
    return id;
  }

  getAction(episodeId, observation) {
    return this.#call("get_action", { episode_id: episodeId, observation });
  }

  /** One forward pass. Takes and gives arrays, in the same order. */
  getActions(episodeIds, observations) {
    return this.#call("get_actions", { episode_ids: episodeIds, observations });
  }

  async logAction(episodeId, observation, action, { actionLogp } = {}) {
    const fields = { episode_id: episodeId, observation, action, action_logp: actionLogp };
    await this.#call("log_action", fields);
  }

  /** With many agents, `reward`, `info`, `done` and `truncated` are objects by agent. */
  async logReturns(episodeId, reward, { info, step, done, truncated } = {}) {
    const flags = { multiagent_done_dict: done, truncated_dict: truncated };
    await this.#call("log_returns", { episode_id: episodeId, reward, info, step, ...flags });
  }

  async endEpisode(episodeId, observation, { truncated = false } = {}) {
    await this.#call("end_episode", { episode_id: episodeId, observation, truncated });
    this.#open.delete(episodeId);
  }

  /** Ends the open episodes as truncated, if the server is there. */
  async close() {
    this.#retryTimeoutMs = 0;
    for (const id of this.#open) {
      await this.#call("abandon_episode", { episode_id: id }).catch(() => {});
    }
    this.#options.agent.destroy();
  }

  async #call(call, fields) {
    await (this.#placed ??= this.#place());
    const channel = this.#idleChannels.pop() ?? { channel: this.#channelCount++, seq: 0 };
    channel.seq += 1;
    try {
      const request = { client: this.#name, ...channel, calls: [{ call, ...fields }] };
      const [outcome] = (await this.#post("/v1/calls", request)).outcomes;
      if (outcome.warning) process.emitWarning(outcome.warning);
      if (!outcome.error) return outcome.result;
      if (["unknown_episode", "episode_ended"].includes(outcome.error.code)) {
        this.#open.delete(fields.episode_id);
      }
      throw new PolicyError(outcome.error);
    } finally {
      this.#idleChannels.push(channel);
    }
  }

  // With several runners, the first one says which to use.
  async #place() {
    try {
      const [host, port] = (await this.#post("/v1/hello", {})).use_instead ?? [];
      if (host) this.#url.hostname = host;
      if (port) this.#url.port = port;
    } catch (error) {
      this.#placed = undefined;
      throw error;
    }
  }

  async #post(path, message) {
    const body = JSON.stringify(message, (_, v) => (ArrayBuffer.isView(v) ? Array.from(v) : v));
    let deadline;
    for (let pauseMs = 5; ; pauseMs = Math.min(2 * pauseMs, 1000)) {
      let text;
      try {
        text = await this.#send(path, body);
      } catch (error) {
        deadline ??= Date.now() + this.#retryTimeoutMs;
        if (Date.now() >= deadline) {
          const message = `No server answers at ${this.#url.host}: ${error.message}`;
          throw new PolicyError({ code: "server_unreachable", message });
        }
        await sleep(pauseMs);
        continue;
      }
      const reply = JSON.parse(text);
      if (reply.error) throw new PolicyError(reply.error);
      return reply;
    }
  }

  #send(path, body) {
    return new Promise((resolve, reject) => {
      const request = this.#transport.request(new URL(path, this.#url), this.#options, (reply) => {
        reply.toArray().then((chunks) => resolve(Buffer.concat(chunks).toString()), reject);
      });
      request.on("error", reject).end(body);
    });
  }
}
