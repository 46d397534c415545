// A simulator in JavaScript: a pole on a cart, with the spaces of gymnasium's CartPole-v1.
//
//   external-env serve --env CartPole-v1 --algo ppo
//   node cartpole.js http://127.0.0.1:9900 [STOP_RETURN] [SEED]

import { PolicyClient } from "./client.js";

const { EXTERNAL_ENV_ADDRESS = "http://127.0.0.1:9900", EXTERNAL_ENV_SEED = 1 } = process.env;
const [address = EXTERNAL_ENV_ADDRESS, stopReturn = 80, seed = EXTERNAL_ENV_SEED] =
  process.argv.slice(2);
const [GRAVITY, CART_KG, POLE_KG, HALF_POLE_M, PUSH_N, TICK_S] = [9.8, 1, 0.1, 0.5, 10, 0.02];
const MAX_STEPS = 500;

let lastDraw = Number(seed) + 1;
const random = () => (lastDraw = (lastDraw * 48271) % 2147483647) / 2147483647;

function advance([x, speed, angle, spin], action) {
  const [sin, cos, kg] = [Math.sin(angle), Math.cos(angle), CART_KG + POLE_KG];
  const drive = ((action ? PUSH_N : -PUSH_N) + POLE_KG * HALF_POLE_M * spin ** 2 * sin) / kg;
  const turn = (GRAVITY * sin - cos * drive) / (HALF_POLE_M * (4 / 3 - (POLE_KG * cos ** 2) / kg));
  const push = drive - (POLE_KG * HALF_POLE_M * turn * cos) / kg;
  return [x + TICK_S * speed, speed + TICK_S * push, angle + TICK_S * spin, spin + TICK_S * turn];
}

async function play(client) {
  let state = Array.from({ length: 4 }, () => (random() - 0.5) / 10);
  const episode = await client.startEpisode();
  for (let steps = 1; ; steps++) {
    state = advance(state, await client.getAction(episode, state));
    await client.logReturns(episode, 1);
    const hasFallen = Math.abs(state[0]) > 2.4 || Math.abs(state[2]) > Math.PI / 15;
    if (hasFallen || steps === MAX_STEPS) {
      await client.endEpisode(episode, state, { truncated: !hasFallen });
      return steps;
    }
  }
}

const client = new PolicyClient(address, { token: process.env.EXTERNAL_ENV_TOKEN });
const returns = [];
const mean = () => returns.slice(-100).reduce((a, b) => a + b, 0) / 100;
while (mean() < stopReturn) {
  try {
    returns.push(await play(client));
  } catch (error) {
    if (error.code !== "unknown_episode") throw error;
    console.log("The server has restarted, so the episode is gone.");
    continue;
  }
  if (returns.length % 100 === 0) console.log(`${returns.length} episodes, mean return ${mean()}`);
}
console.log(`Reached ${mean()} after ${returns.reduce((a, b) => a + b)} steps.`);
await client.close();
