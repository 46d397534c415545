// A client for external-env's policy server, on Node's own modules. docs/protocol.md has the wire.

import { randomUUID } from "node:crypto";
import { PolicyError, Transport } from "./transport.js";

export { PolicyError };

const MAX_BACKLOG = 200_000;
const LATE = Symbol("late");
const GONE = ["unknown_episode", "episode_ended"];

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
   * `ca` is a certificate to trust, for an https address. `timeoutMs` is the longest that a call
   * takes: a request for an action then throws "action_timeout" and leaves the episode unchanged,
   * and any other call returns and is delivered in the background.
   */
  constructor(address, { token, ca, retryTimeoutMs = 60_000, timeoutMs } = {}) {
    this.#transport = new Transport(address, { token, ca, retryTimeoutMs });
    this.#timeoutMs = timeoutMs;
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

  /** One forward pass. Takes and gives arrays, in the same order. */
  getActions(episodeIds, observations, { timeoutMs = this.#timeoutMs } = {}) {
    const call = { call: "get_actions", episode_ids: episodeIds, observations };
    return this.#ask(episodeIds, call, timeoutMs);
  }

  logAction(episodeId, observation, action, { actionLogp } = {}) {
    return this.#tell("log_action", episodeId, { observation, action, action_logp: actionLogp });
  }

  /** With many agents, `reward`, `info`, `done` and `truncated` are objects by agent. */
  logReturns(episodeId, reward, { info, step, done, truncated } = {}) {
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
    const prepare = (copy) => {
      if (timeoutMs === undefined) return copy;
      if (this.#transport.features.includes("provisional_actions")) {
        return isWanted && { ...copy, provisional: true };
      }
      const message = "timeoutMs needs a later release of the server.";
      throw new PolicyError({ code: "configuration", message });
    };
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
    const waitMs = this.#timeoutMs !== undefined && this.#backlog.size ? 0 : this.#timeoutMs;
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
    const copy = JSON.parse(JSON.stringify(call, (_, v) => (ArrayBuffer.isView(v) ? [...v] : v)));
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
      if (outcome.error) throw new PolicyError(outcome.error);
      return outcome.result;
    });
    const isEnd = ["end_episode", "abandon_episode"].includes(call.call);
    const forgetIf = (isOver) => {
      if (isOver && ids.length === 1 && episodes[0].latest === latest) this.#episodes.delete(ids[0]);
    };
    const latest = answer.then(
      () => forgetIf(isEnd),
      ({ code }) => forgetIf(GONE.includes(code) || (isStart && code !== "duplicate_episode")),
    );
    ids.forEach((id, i) => {
      episodes[i].latest = latest;
      episodes[i].isUnconfirmed &&= isStart;
      this.#episodes.set(id, episodes[i]);
    });
    return answer;
  }
}

function timedOut(message) {
  return new PolicyError({ code: "action_timeout", message });
}

/** Resolves as the promise does, or to LATE after so many milliseconds. */
function within(promise, ms) {
  if (ms === undefined) return promise;
  let alarm;
  const late = new Promise((resolve) => (alarm = setTimeout(resolve, ms, LATE)));
  return Promise.race([promise, late]).finally(() => clearTimeout(alarm));
}
