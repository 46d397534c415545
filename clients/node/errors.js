// The client's errors, by whose fault they are.

/** The base of all. `code` is the server's, such as "invalid_observation". */
export class PolicyError extends Error {
  constructor({ code, message }) {
    super(message);
    this.name = new.target.name;
    this.code = code;
  }
}

/** The call was refused, and changed nothing. */
export class InvalidCall extends PolicyError {}
/** The episode is not open, as after a restart of the server. Start another. */
export class UnknownEpisode extends InvalidCall {}
export class ConfigurationError extends PolicyError {}
export class Unauthorized extends ConfigurationError {}
/** No action came in time. The episode is unchanged, so you can act yourself and log that. */
export class ActionTimeout extends PolicyError {}
export class ServerUnreachable extends PolicyError {}
export class EnvClosed extends PolicyError {}

const KINDS = [
  [/^(unknown_episode|episode_ended)$/, UnknownEpisode],
  [/^(invalid_.*|duplicate_episode|episode_busy|too_many_episodes)$/, InvalidCall],
  [/^(step_gone|unknown_agent|bad_request)$/, InvalidCall],
  [/^unauthorized$/, Unauthorized],
  [/^configuration$/, ConfigurationError],
  [/^action_timeout$/, ActionTimeout],
  [/^server_unreachable$/, ServerUnreachable],
  [/^env_closed$/, EnvClosed],
];

/** Returns the error of the class that fits the code. */
export function errorOf(failure) {
  const [, Kind = PolicyError] = KINDS.find(([codes]) => codes.test(failure.code)) ?? [];
  return new Kind(failure);
}
