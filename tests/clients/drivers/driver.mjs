// Makes the calls that it reads, one a line. tests/clients/driving.py describes the lines.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { PolicyClient } from "../../../clients/node/client.js";

let client;
const milliseconds = (seconds) => seconds && (seconds > 1e9 ? Infinity : 1000 * seconds);
const revive = (_, value) =>
  value === "NaN" ? NaN : value?.bytes ? Buffer.from(value.bytes) : value;

async function makeCall({ call, episode, observation, timeout_s, ...line }) {
  const deadline = timeout_s ? { timeoutMs: milliseconds(timeout_s) } : {};
  switch (call) {
    case "connect": {
      const ca = line.ca_file && readFileSync(line.ca_file);
      const retryTimeoutMs = milliseconds(line.retry_timeout_s);
      client = new PolicyClient(line.address, { token: line.token, ca, retryTimeoutMs, ...deadline });
      return;
    }
    case "start_episode":
      return client.startEpisode({ episodeId: episode, trainingEnabled: line.training_enabled });
    case "get_action":
      return "fallback" in line
        ? client.getActionOr(episode, observation, line.fallback, deadline)
        : client.getAction(episode, observation, deadline);
    case "get_actions":
      return client.getActions(line.episodes, line.observations, deadline);
    case "log_action":
      return client.logAction(episode, observation, line.action, { actionLogp: line.action_logp });
    case "log_returns":
      return client.logReturns(episode, line.reward, line);
    case "end_episode":
      return client.endEpisode(episode, observation, line);
    case "play":
      episode = await client.startEpisode();
      for (let left = line.steps; left--; ) {
        await client.getAction(episode, observation);
        await client.logReturns(episode, 1);
      }
      return client.endEpisode(episode, observation);
    default:
      return client.close();
  }
}

for await (const text of createInterface({ input: process.stdin })) {
  const answer = await makeCall(JSON.parse(text, revive)).then(
    (result) => ({ result: result ?? null }),
    ({ name, code, message }) => ({ kind: name, code, message }),
  );
  console.log(JSON.stringify(answer));
}
