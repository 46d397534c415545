// A client for external-env's policy server, on Node's own modules. docs/protocol.md has the wire.

import { randomUUID } from "node:crypto";
import { UnknownEpisode, errorOf } from "./errors.js";
import { Transport } from "./transport.js";

export * from "./errors.js";

const MAX_BACKLOG = 200_000;
const LATE = Symbol("late");
// A timer of more than this would fire at once.
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/**
 * The calls of an external env. Each counts once, however often the connection is lost.
 * Calls for different episodes may be in progress at the same time.
 */
export class PolicyClient {
  #transport;
  #timeoutMs;
  /** For each episode, its latest call, what is to be confirmed, and any error not yet thrown. */
  #episodes = new Map();
  #backlog = new Set();

  /**
   * Without an address, it reads EXTERNAL_ENV_ADDRESS and EXTERNAL_ENV_TOKEN.
   * `ca` is a certificate to trust, for an https address. `timeoutMs` is the longest that a call
   * takes: a request for an action then throws "action_timeout" and leaves the episode unchanged,
   * and any other call returns and is delivered in the background.
   */
  constructor(address, { token, ca, retryTimeoutMs = 60_000, timeoutMs } = {}) {
    if (address == null) {
      address = process.env.EXTERNAL_ENV_ADDRESS;
      token ??= process.env.EXTERNAL_ENV_TOKEN;
    }
    this.#transport = new Transport(address, { token, ca, retryTimeoutMs });
    this.#timeoutMs = limitOf(timeoutMs);
  }

  async startEpisode({ episodeId, trainingEnabled = true } = {}) {
    const id = episodeId ?? randomUUID();
    await this.#tell("start_episode", id, { training_enabled: trainingEnabled });
    return id;
  }

  getAction(episodeId, observation, { timeoutMs = this.#timeoutMs } = {}) {
    const call = { call: "get_action", episode_id: episodeId, observation };
    return this.#ask([episodeId], call, timeoutMs);
  }

  /** Does the same, but logs and returns `fallback` if no action comes in time. */
  async getActionOr(episodeId, observation, fallback, options) {
    const seen = copyOf(observation);
    try {
      return await this.getAction(episodeId, seen, options);
    } catch (error) {
      if (error.code !== "action_timeout") throw error;
      await this.logAction(episodeId, seen, fallback);
      return fallback;
    }
  }

  /** One forward pass. Takes and gives arrays, in the same order. */
  getActions(episodeIds, observations, { timeoutMs = this.#timeoutMs } = {}) {
    const call = { call: "get_actions", episode_ids: episodeIds, observations };
    return this.#ask(episodeIds, call, timeoutMs);
  }

  async logAction(episodeId, observation, action, { actionLogp } = {}) {
    requireFinite(actionLogp, "invalid_action", "logAction: actionLogp", episodeId);
    return this.#tell("log_action", episodeId, { observation, action, action_logp: actionLogp });
  }

  /** With many agents, `reward`, `info`, `done` and `truncated` are objects by agent. */
  async logReturns(episodeId, reward, { info, step, done, truncated } = {}) {
    requireFinite(reward, "invalid_reward", "logReturns: the reward", episodeId);
    const flags = { multiagent_done_dict: done, truncated_dict: truncated };
    return this.#tell("log_returns", episodeId, { reward, info, step, ...flags });
  }

  endEpisode(episodeId, observation, { truncated = false } = {}) {
    return this.#tell("end_episode", episodeId, { observation, truncated });
  }

  /** Delivers what is left and ends the open episodes as truncated, if the server is there. */
  async close() {
    if (!this.#backlog.size) this.#transport.stopRetrying();
    const endings = [...this.#episodes]
      .filter(([, episode]) => !episode.isAsking)
      .map(([id]) => this.#enqueue([id], { call: "abandon_episode", episode_id: id }));
    const patienceMs = this.#timeoutMs && Math.max(this.#timeoutMs, 1000);
    const ended = Promise.allSettled(endings);
    let count;
    do count = this.#backlog.size;
    while ((await within(ended, patienceMs)) === LATE && this.#backlog.size < count);
    this.#transport.close();
  }

  // The server stores a provisional action only once it hears that the action has arrived.
  async #ask(ids, call, timeoutMs) {
    let isWanted = true;
    timeoutMs = limitOf(timeoutMs);
    const prepare = (copy) =>
      timeoutMs === undefined ? copy : isWanted && { ...copy, provisional: true };
    const answer = this.#enqueue(ids, call, prepare);
    const episodes = ids.map((id) => this.#episodes.get(id));
    for (const episode of episodes) episode.isAsking = true;
    const result = await within(answer, timeoutMs).finally(() => {
      for (const episode of episodes) episode.isAsking = false;
    });
    if (result === LATE) {
      isWanted = false;
      this.#leave(answer, () => {});
      throw timedOut("No action came within timeoutMs. The episode is unchanged.");
    }
    for (const episode of episodes) episode.isUnconfirmed = timeoutMs !== undefined;
    return result;
  }

  async #tell(name, id, fields) {
    if (this.#backlog.size >= MAX_BACKLOG) {
      throw timedOut("The client's backlog for the server is full. Nothing has changed.");
    }
    const answer = this.#enqueue([id], { call: name, episode_id: id, ...fields });
    const episode = this.#episodes.get(id);
    const waitMs = this.#backlog.size ? 0 : this.#timeoutMs;
    if ((await within(answer, waitMs)) !== LATE) return;
    this.#leave(answer, (error) => {
      if (!episode.error) process.emitWarning(`Steps of the episode ${id} are lost: ${error}`);
      episode.error ??= error;
    });
  }

  #leave(answer, onError) {
    this.#backlog.add(answer);
    answer.catch(onError).finally(() => this.#backlog.delete(answer));
  }

  /** Makes a call once the earlier calls of its episodes are done. Its values are copied now. */
  #enqueue(ids, call, prepare = (copy) => copy) {
    const copy = copyOf(call);
    const episodes = ids.map((id) => this.#episodes.get(id) ?? {});
    const isStart = call.call === "start_episode";
    const confirmations = ids
      .filter((_, i) => episodes[i].isUnconfirmed && !isStart)
      .map((id) => ({ call: "confirm_action", episode_id: id }));
    const answer = Promise.all(episodes.map((episode) => episode.latest)).then(async () => {
      if (isStart) episodes[0].error = undefined;
      const failed = episodes.find((episode) => episode.error);
      if (failed && call.call !== "abandon_episode") throw failed.error;
      await this.#transport.connect();
      const calls = [...confirmations, prepare(copy)].filter(Boolean);
      while (calls.length > 1000) await this.#transport.request(calls.splice(0, 1000));
      const outcome = (calls.length && (await this.#transport.request(calls)).at(-1)) || {};
      if (outcome.warning) process.emitWarning(outcome.warning);
      if (outcome.error) throw errorOf(outcome.error);
      return outcome.result;
    });
    const isEnd = ["end_episode", "abandon_episode"].includes(call.call);
    const forgetIf = (isOver) => {
      if (isOver && ids.length === 1 && episodes[0].latest === latest) this.#episodes.delete(ids[0]);
    };
    const latest = answer.then(
      () => forgetIf(isEnd),
      (error) =>
        forgetIf(error instanceof UnknownEpisode || (isStart && error.code !== "duplicate_episode")),
    );
    ids.forEach((id, i) => {
      episodes[i].latest = latest;
      episodes[i].isUnconfirmed &&= isStart;
      this.#episodes.set(id, episodes[i]);
    });
    return answer;
  }
}

/** A Buffer has a `toJSON` of its own, so this looks at each value before that is applied. */
function copyOf(value) {
  function plain(key, converted) {
    const given = ArrayBuffer.isView(this[key]) ? Array.from(this[key]) : converted;
    if (given instanceof Map) return Object.fromEntries(given);
    return typeof given === "bigint" ? Number(given) : given;
  }
  return JSON.parse(JSON.stringify(value ?? null, plain));
}

/** JSON has no NaN and no infinity, and the null in their place could pass for a missing value. */
function requireFinite(value, code, what, episodeId) {
  if (value == null) return;
  const byAgent = value instanceof Map ? Object.fromEntries(value) : value;
  const numbers = Object.values(typeof value === "object" ? byAgent : [value]);
  if (numbers.some((n) => n === undefined || (typeof n === "number" && !Number.isFinite(n)))) {
    const problem = "is NaN, infinite or undefined. The episode is unchanged.";
    const message = `${what} in episode '${episodeId}' ${problem}`;
    throw errorOf({ code, message });
  }
}

/** Returns undefined for no limit. */
function limitOf(timeoutMs) {
  if (timeoutMs == null || timeoutMs > LONGEST_TIMER_MS) return undefined;
  if (typeof timeoutMs === "number" && timeoutMs > 0) return timeoutMs;
  const message = `timeoutMs is ${timeoutMs}. Pass milliseconds above 0, or Infinity.`;
  throw errorOf({ code: "configuration", message });
}

function timedOut(message) {
  return errorOf({ code: "action_timeout", message });
}

/** Resolves as the promise does, or to LATE after so many milliseconds. */
function within(promise, ms) {
  if (ms === undefined) return promise;
  let alarm;
  const late = new Promise((resolve) => (alarm = setTimeout(resolve, ms, LATE)));
  return Promise.race([promise, late]).finally(() => clearTimeout(alarm));
}
