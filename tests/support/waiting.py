import time

from google.protobuf.empty_pb2 import Empty

from tensorherd import Unavailable


def wait_for(condition, seconds=30):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def node_states(client):
    return {node.name: node.state for node in client.status().nodes}


def usage(model):
    return model.client.status().deployment(model.name).replicas[0].usage


def shards(model):
    return list(model.client.status().deployment(model.name).replicas[0].shards)


def answers(client):
    try:
        return client.status()
    except Unavailable:
        return None


def stored_records(client):
    return {each.key: each.value for each in client.connection.stream("Backup", Empty())}
