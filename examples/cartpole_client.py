"""A simulator in a process of its own. It needs neither Ray nor torch.

external-env serve --env CartPole-v1 --algo ppo
python examples/cartpole_client.py http://127.0.0.1:9900 --mode local
"""

import argparse
import statistics

import gymnasium as gym

from external_env import EpisodeEnded, PolicyClient


def play(client: PolicyClient, env: gym.Env, random_share: float) -> float:
    episode, total = client.start_episode(), 0.0
    observation, _ = env.reset()
    terminated = truncated = False
    while not (terminated or truncated):
        if env.np_random.random() < random_share:
            action = env.np_random.integers(2)
            client.log_action(episode, observation, action, action_logp=-0.6931)
        else:
            action = client.get_action(episode, observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        client.log_returns(episode, reward)
        total += reward
    client.end_episode(episode, observation, truncated=not terminated)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description="Plays CartPole until it goes well.")
    parser.add_argument("address")
    parser.add_argument("--mode", choices=["remote", "local"], default="remote")
    parser.add_argument("--random-share", type=float, default=0.0)
    parser.add_argument("--stop-return", type=float, default=80.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env, returns = gym.make("CartPole-v1"), []
    env.reset(seed=args.seed)
    with PolicyClient(args.address, args.mode, seed=args.seed) as client:
        while len(returns) < 100 or statistics.mean(returns[-100:]) < args.stop_return:
            try:
                returns.append(play(client, env, args.random_share))
            except EpisodeEnded as error:  # The server has restarted.
                print(error, flush=True)
    print(f"Reached {statistics.mean(returns[-100:])} after {sum(returns):.0f} steps.")


if __name__ == "__main__":
    main()
