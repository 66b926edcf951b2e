"""Tries every layout on small random clusters. As a program, it compares the planner with that on many."""

import functools
import itertools
import math
import random
import sys

import numpy as np

from tensorherd import DoesNotFit
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.prediction import Pipeline, goal_streams, predict
from tensorherd.coordinator.planning.ranks import Ranks
from tensorherd.coordinator.planning.search import plan
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.node_pb2 import Path
from tests.support.cores import GIB, model_profile, offer


def random_cluster(chance, count, size):
    """Together the hosts have about one to four times `size` bytes, and speeds and links that differ up to 20-fold."""
    room, paths = size / GIB * chance.uniform(1.2, 4) / count, {f"h{at}": {} for at in range(count)}
    for one, other in itertools.combinations(paths, 2):
        slowness = chance.choice([1, 1, 1, 3, 20])
        paths[one][other] = paths[other][one] = Path(host="h", latency=2e-4 * slowness, bandwidth=1.2e8 / slowness)
    return [
        offer(name, room * chance.uniform(0.4, 1.6) + 0.1, 20 ** chance.random() / 4, paths=own)
        for name, own in paths.items()
    ]


def random_case(seed, hosts):
    chance, parameters = random.Random(seed), random.Random(-seed).choice([10**7, 10**8, 10**9])
    layers = chance.randint(3, 7)
    profile = model_profile(layers, chance.choice([1, 2]), parameters, heads=chance.randint(1, 3), parts=6)
    options = {"goal": chance.choice(["latency", "throughput"]), "max_batch": chance.choice([4, 32])}
    spec = DeploymentSpec.parse({"model": "org/m", "max_context": 1024, **options})
    return profile, spec, random_cluster(chance, chance.choice(hosts), 2 * (layers + 3) * parameters)


def _splits(total, count):
    return [(0, *inner, total) for inner in itertools.combinations(range(1, total), count - 1)]


def best_seconds(profile, spec, offers):
    """A token's, over every choice and order of devices, tensor degree, share of heads and parts, and cut."""
    kinds, splitting, best = Kinds(profile, spec), profile.splitting, math.inf

    @functools.cache
    def table(group, batch):
        deals = itertools.product(_splits(splitting.heads, len(group)), _splits(splitting.parts, len(group)))
        ways = [Ranks(kinds, group, tuple(np.diff(heads)), tuple(np.diff(parts))) for heads, parts in deals]
        return np.min([ranks.seconds(batch) + ranks.delays(spec.max_context) for ranks in ways], axis=0).tolist()

    for degree, count in itertools.product(range(1, splitting.heads + 1), range(1, len(profile.layers) + 1)):
        for devices in itertools.permutations(offers, degree * count):
            groups = [devices[at : at + degree] for at in range(0, len(devices), degree)]
            pipeline = Pipeline(kinds, [group[0] for group in groups], goal_streams(spec))
            tables = [table(group, pipeline.batch) for group in groups]
            for bounds in _splits(len(profile.layers), count):
                seconds = [each[first][end] for each, first, end in zip(tables, bounds, bounds[1:], strict=False)]
                best = min(best, pipeline.token_seconds(max(seconds), sum(seconds)))
    return best


def planned_seconds(profile, spec, offers):
    try:
        placement = plan(profile, spec, offers)
    except DoesNotFit:
        return math.inf
    free = {each.place: each.free_bytes for each in offers}
    assert all(shard.memory_bytes <= free.pop((shard.node, shard.device)) for shard in placement.shards)
    return predict(Kinds(profile, spec), placement, offers, goal_streams(spec)).token_seconds


def excess(seed, hosts):
    """The planner's time over the best. None if nothing fits."""
    best, planned = (function(*random_case(seed, hosts)) for function in (best_seconds, planned_seconds))
    return None if math.isinf(best) and math.isinf(planned) else planned / best


if __name__ == "__main__":
    for hosts, count in ((range(2, 6), int(sys.argv[1])), ([6], int(sys.argv[1]) // 5), ([7], int(sys.argv[1]) // 20)):
        found = {seed: each for seed in range(count) if (each := excess(seed, hosts))}
        values, over = list(found.values()), [seed for seed, each in found.items() if each > 1.02]
        print(f"{hosts[0]} to {hosts[-1]} hosts, {len(found)} clusters that fit:", end=" ")
        print(f"{np.mean(values) - 1:.2%} from the best on average, {max(values) - 1:.2%} at worst, over 2% in {over}")
