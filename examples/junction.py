"""A traffic light at a junction in SUMO, a simulator that runs its own loop.

It needs the extra "sumo". The tutorial takes it from here to a deployed policy.
"""

import random
import tempfile
from pathlib import Path

import libsumo
from gymnasium import spaces

from external_env import ExternalEnv

ROADS = {"north": (0, 150), "south": (0, -150), "east": (150, 0), "west": (-150, 0)}
OPPOSITE = {"north": "south", "south": "north", "east": "west", "west": "east"}
GREEN_S, YELLOW_S = 6, 3


def timer(observation):
    """The rule that runs the junction today: it switches after 12 seconds of green."""
    return int(observation[4] >= 12)


class Junction(ExternalEnv):
    """Every few seconds, the light keeps its green (action 0) or gives it to the other road (1).

    It observes the waiting and the moving cars on the green road and on the red one, and how many
    seconds the green has lasted. The reward is minus the minutes that cars spend waiting.
    """

    def __init__(self, seed=None, seconds=300):
        super().__init__(spaces.Discrete(2), spaces.Box(0, 10_000, (5,)))
        self.rng, self.seconds = random.Random(seed), seconds

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            network = build_network(Path(folder))
            while True:
                seed = str(self.rng.randrange(2**31))
                libsumo.start(["sumo", "-n", network, "--seed", seed, "--no-warnings", "true"])
                try:
                    self.play()
                finally:
                    libsumo.close()

    def play(self):
        for road in ROADS:
            libsumo.route.add(road, [f"{road}-in", f"{OPPOSITE[road]}-out"])
        self.cars_per_s = {road: self.rng.uniform(0.02, 0.2) for road in ROADS}
        self.green, self.green_s = ("north", "south"), 0
        episode = self.start_episode()
        while libsumo.simulation.getTime() < self.seconds:
            waited_s = 0
            if self.get_action(episode, self.observe()):
                waited_s += self.drive("y", YELLOW_S)
                self.green, self.green_s = tuple(sorted(ROADS.keys() - self.green)), 0
            waited_s += self.drive("G", GREEN_S)
            self.green_s += GREEN_S
            self.log_returns(episode, -waited_s / 60, {"waited_s": waited_s})
        self.end_episode(episode, self.observe(), truncated=True)  # The traffic goes on.

    def drive(self, colour, seconds):
        """Shows a colour to the road that has the right of way. Returns the seconds waited."""
        lanes = libsumo.trafficlight.getControlledLanes("middle")
        state = "".join(colour if lane.split("-")[0] in self.green else "r" for lane in lanes)
        libsumo.trafficlight.setRedYellowGreenState("middle", state)
        waited_s = 0
        for _ in range(seconds):
            for road, rate in self.cars_per_s.items():
                if self.rng.random() < rate:
                    name = f"{road}-{libsumo.simulation.getTime()}"
                    libsumo.vehicle.add(name, road, departSpeed="max")
            libsumo.simulationStep()
            waited_s += sum(libsumo.edge.getLastStepHaltingNumber(f"{road}-in") for road in ROADS)
        return waited_s

    def observe(self):
        counts = []
        for roads in self.green, ROADS.keys() - self.green:
            waiting = sum(libsumo.edge.getLastStepHaltingNumber(f"{road}-in") for road in roads)
            cars = sum(libsumo.edge.getLastStepVehicleNumber(f"{road}-in") for road in roads)
            counts += [waiting, cars - waiting]
        return [*counts, self.green_s]


def build_network(folder):
    """Writes four roads of 150 metres that meet at one light. All cars go straight on."""
    edges, junctions, connections = [], [], []
    for number, (road, (x, y)) in enumerate(ROADS.items()):
        for name, start, end, shape in (
            (f"{road}-in", road, "middle", f"{x},{y} 0,0"),
            (f"{road}-out", "middle", road, f"0,0 {x},{y}"),
        ):
            lane = f'<lane id="{name}_0" index="0" speed="13.9" length="150" shape="{shape}"/>'
            edges.append(f'<edge id="{name}" from="{start}" to="{end}">{lane}</edge>')
        place = f'x="{x}" y="{y}" incLanes="{road}-out_0" intLanes=""'
        junctions.append(f'<junction id="{road}" type="dead_end" {place}/>')
        connections.append(
            f'<connection from="{road}-in" to="{OPPOSITE[road]}-out" fromLane="0" toLane="0" '
            f'tl="middle" linkIndex="{number}" dir="s" state="o"/>'
        )
    lanes = " ".join(f"{road}-in_0" for road in ROADS)
    requests = "".join(f'<request index="{i}" response="0000" foes="0000"/>' for i in range(4))
    light = (
        '<tlLogic id="middle" type="static" programID="0"><phase duration="9" state="GGGG"/>'
        '</tlLogic><junction id="middle" type="traffic_light" x="0" y="0" intLanes="" '
        f'incLanes="{lanes}">{requests}</junction>'
    )
    file = folder / "junction.net.xml"
    file.write_text(
        f'<net version="1.9">{"".join([*edges, light, *junctions, *connections])}</net>'
    )
    return str(file)
