"""Every check that the gate has. Users' allow files and reports hold the ids: they never change."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

OLDEST_SUPPORTED_RAY = "2.44.1"
OLDEST_PROBED_RAY = "2.38.0"

# The user's tests are checks too: this one for the run, and this prefix and a node id for each.
PYTEST = "pytest"
PYTEST_LIMIT_S = 600.0

# Adam magnifies rounding errors, and a shuffled batch is summed in another order.
_UPDATE_TOLERANCE = 2e-3

# The ids of the checks that train to a known answer end with whose class they use.
STOCK, RECIPE = "stock", "recipe"

TARGETS = {"torch": ("new", "old"), "tf2": ("tf2",)}


@dataclass(frozen=True)
class Check:
    id: str
    function: str
    """``module.name`` within ``gate.checks``."""
    arguments: tuple[str, ...] = ()
    limit_s: float = 120.0
    needs_ray: bool = True
    alters_training: bool = False
    """Whether a value that changes is a regression."""
    tolerance: float = 1e-4
    """By what share two values may differ. Two builds of a library may round float32 otherwise."""
    loss: str = ""
    """What to say when a pass becomes a failure."""

    @property
    def kind(self) -> str:
        return kind_of(self.id)

    @property
    def is_quick(self) -> bool:
        return self.kind in _QUICK_KINDS and not _NOT_QUICK.fullmatch(self.id)


def kind_of(check_id: str) -> str:
    return check_id.partition("/")[0]


def is_recipes_answer(check_id: str) -> bool:
    return kind_of(check_id) == "known" and check_id.endswith(f"-{RECIPE}")


def _contract(target: str) -> Iterator[Check]:
    for name in (
        *("fragment-size", "whole-episodes", "transitions", "end-flags", "nested-spaces"),
        *("logged-actions", "logged-action-logp", "action-scale", "training-disabled"),
        *("many-agents", "out-of-bounds", "bad-call", "loop-error", "policy-error", "shutdown"),
        "private-names",
    ):
        function = f"contract.{name.replace('-', '_')}"
        yield Check(f"contract/{target}/{name}", function, (target,), 30.0, needs_ray=False)
    yield Check(f"contract/{target}/episode-metrics", "contract.episode_metrics", (target,))


def _fingerprints(target: str) -> Iterator[Check]:
    prefix = f"fingerprint/{target}"
    yield Check(
        f"{prefix}/sample", "fingerprints.sample", (target,), 30.0, False, alters_training=True
    )
    for algo in "ppo", "dqn":
        yield Check(
            f"{prefix}/{algo}-batch", "fingerprints.batch", (target, algo), alters_training=True
        )
    yield Check(f"{prefix}/metric-keys", "fingerprints.metric_keys", (target,))


def _updates(stack: str) -> Iterator[Check]:
    if stack == "tf2":  # These checks read torch's tensors.
        return
    both, is_new = ("discrete", "continuous"), stack == "new"
    variants = {
        "pg": both,
        "ppo": (*both, "recurrent", "nested", "camera", "agents", "masked", "recipe"),
        "sac": (*both, "recipe"),
        "appo": (*both, "recipe"),
        "impala": (*both, "recurrent", "recipe"),
        "dqn": ("double", "simple", "distributional", "c51", "agents", "masked", "recipe"),
    }
    if is_new:
        variants |= {"bc": both[:1], "marwil": both[1:], "cql": both[1:]}
    variants["dqn"] += ("recurrent",) if is_new else ("noisy",)

    def update(name: str, function: str, *arguments: str) -> Check:
        own = stack, *arguments
        return Check(
            f"update/{stack}/{name}",
            function,
            own,
            alters_training=True,
            tolerance=_UPDATE_TOLERANCE,
        )

    for algo, own in variants.items():
        yield from (update(f"{algo}-{each}", "updates.update", algo, each) for each in own)
    yield update("ppo-actions", "updates.executed_actions")
    yield update("sac-actions", "updates.squashed_actions")
    yield Check(f"update/{stack}/priorities", "replay.priorities", (stack,), 30.0, False, True)
    for name in ("full", "agents", "n-step-range")[: 2 + is_new]:
        yield update(f"replay-{name}", "replay.drawn", name)
    for algo in "ppo", "dqn", "impala", "recipe":
        yield update(f"{algo}-remote", "remote.remote", algo)
    for name in "gae", "ppo-loss", "dqn-loss", "vtrace", "distributions", "exploration", "resume":
        yield Check(f"known/{stack}/{name}", f"known.{name.replace('-', '_')}", (stack,))
    for algo in "ppo", "appo", "impala", "dqn", "sac":
        # RLlib's own DQN and SAC cannot be built on the old API stack.
        for whose in (STOCK, RECIPE) if is_new or algo not in ("dqn", "sac") else (RECIPE,):
            yield Check(f"known/{stack}/{algo}-{whose}", "answers.learned", (stack, algo, whose))


def _training(target: str) -> Iterator[Check]:
    for algo in "pg", "dqn":
        arguments = target, algo
        yield Check(
            f"learning/{target}/{algo}",
            "training.learns",
            arguments,
            1200.0,
            loss="stopped learning",
        )
        yield Check(f"checkpoint/{target}/{algo}", "training.checkpoint", arguments)
    loss = "sampling is much slower"
    yield Check(f"speed/{target}", "training.speed", (target,), loss=loss)
    if target != "tf2":  # There, all sampling goes through the connectors.
        yield Check(f"speed/{target}/connectors", "training.connector_speed", (target,), loss=loss)


def _probe(name: str, loss: str) -> Check:
    return Check(f"probe/{name}", f"probes.{name.replace('-', '_')}", limit_s=180.0, loss=loss)


_COMMON = (
    Check("fingerprint/data-defaults", "fingerprints.data_defaults", (), 30.0, False, True),
    Check("fingerprint/loss-defaults", "fingerprints.loss_defaults", (), 30.0, False, True),
    Check("fingerprint/other-defaults", "fingerprints.other_defaults", (), 30.0, False),
    _probe("stock-external-env", "stock ExternalEnv stopped sampling"),
    _probe("policy-server", "RLlib's policy server is gone"),
    _probe("old-stack-dqn", "RLlib's DQN can no longer be built on the old API stack"),
    _probe("episode-return-mean", "episode_return_mean is no longer a mean of recent returns"),
    _probe("offline-estimators", "RLlib's offline estimators became wrong"),
)
# These run only if the gate is given an experiment file or a checkpoint.
WORKLOAD_UPDATE = Check(
    "workload/update", "workload.update", (), 600.0, True, True, _UPDATE_TOLERANCE
)
WORKLOAD_SAMPLE = Check("workload/sample", "workload.sample", limit_s=600.0)
WORKLOAD_POLICY = Check("workload/policy", "workload.policy", (), 300.0, False, True)

# These take long, and have a twin on the new API stack or only describe RLlib.
_NOT_QUICK = re.compile(r".*/old/(dqn|impala|recipe)-remote|.*/old/.*-stock|.*/offline-estimators")
_QUICK_KINDS = ("contract", "fingerprint", "update", "known", "probe", "workload", PYTEST)
_KINDS = (*_QUICK_KINDS, "learning", "checkpoint", "speed")


def order(check_id: str) -> int:
    """A sort key. Kinds from a later release's report come last."""
    kind = kind_of(check_id)
    return _KINDS.index(kind) if kind in _KINDS else len(_KINDS)


def _checks_for(targets: Sequence[str]) -> list[Check]:
    makers = _contract, _fingerprints, _updates, _training
    checks = [check for make in makers for target in targets for check in make(target)]
    return sorted([*checks, *_COMMON], key=lambda check: order(check.id))


CHECKS = {check.id: check for check in _checks_for(("new", "old", "tf2"))}
CHECKS |= {check.id: check for check in (WORKLOAD_SAMPLE, WORKLOAD_UPDATE, WORKLOAD_POLICY)}


def matches(pattern: str, name: str) -> bool:
    """Only ``*`` is special, since pytest's ids are full of brackets."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL))


@dataclass(frozen=True)
class Selection:
    """Which checks a run is about."""

    quick: bool = False
    framework: str = "torch"
    only: tuple[str, ...] = ()
    experiment: str | None = None
    """The path of a team's experiment file."""
    checkpoint: str | None = None

    def checks(self) -> list[Check]:
        own = [WORKLOAD_UPDATE] * bool(self.experiment) + [WORKLOAD_POLICY] * bool(self.checkpoint)
        return [
            check
            for check in [*_checks_for(TARGETS[self.framework]), *own]
            if self._is_named(check.id) and (check.is_quick or not self.quick)
        ]

    def includes(self, check_id: str) -> bool:
        if check_id in CHECKS:
            return CHECKS[check_id] in self.checks()
        return self._is_named(check_id)

    def _is_named(self, check_id: str) -> bool:
        return not self.only or any(matches(pattern, check_id) for pattern in self.only)
