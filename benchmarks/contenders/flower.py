"""Flower's Ray simulation: an actor for each core, with adaptive clipping at the clients."""

import os

# Flower and Ray read these as they are imported.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    # Loopback only. Otherwise Ray finds its own address by opening a socket toward a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

import functools
import tempfile
import time
from unittest import mock

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyClientSideAdaptiveClipping, FedAvg
from flwr.simulation import run_simulation

from benchmarks.contenders import torch_models
from benchmarks.task import CLIENT_LR, CORES, Examples, Task, Trace, change


def run(task: Task) -> Trace:
    trace = Trace(stamps=[], update=None, examples=0, steps=0)
    server, client = ServerApp(), ClientApp()
    server.main()(lambda grid, _: _serve(task, grid, trace))
    client.train(mods=[adaptiveclipping_mod])(lambda *args: _train(task, *args))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        # Even with the dashboard and usage statistics off, this process would ask the cloud
        # providers' metadata addresses where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray = {"address": "local", "num_cpus": CORES, "num_gpus": 0, "_temp_dir": scratch}
        ray |= {"include_dashboard": False, "log_to_driver": False}
        ray["resources"] = {"TPU": 0}  # looking for one also asks a metadata address
        backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, client, task.population, backend_config=backend)
    return trace


def _serve(task: Task, grid: Grid, trace: Trace) -> None:
    network = torch.nn.Sequential(*torch_models.layers(task))
    start = torch_models.weights(network)

    def count(replies: list[RecordDict], _: str) -> MetricRecord:
        trace.examples += sum(reply["metrics"]["num-examples"] for reply in replies)
        trace.steps += sum(reply["metrics"]["steps"] for reply in replies)
        return MetricRecord()

    def after_round(round_: int, arrays: ArrayRecord) -> None:
        if round_ == 1:
            network.load_state_dict(arrays.to_torch_state_dict())
            trace.update = change(start, torch_models.weights(network))
        if round_:
            trace.stamps.append(time.monotonic())

    fed_avg = FedAvg(
        fraction_train=1e-9,  # leaves the cohort to min_train_nodes, with no rounding
        min_train_nodes=task.cohort,
        min_available_nodes=task.population,
        fraction_evaluate=0,
        train_metrics_aggr_fn=count,
    )
    strategy = DifferentialPrivacyClientSideAdaptiveClipping(
        fed_avg, task.noise, task.cohort, initial_clipping_norm=task.clip
    )
    strategy.start(grid, ArrayRecord(network.state_dict()), task.rounds, evaluate_fn=after_round)


def _train(task: Task, message: Message, context: Context) -> Message:
    network, examples = _kept_by_actor(task)
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), lr=CLIENT_LR)
    x, y = map(torch.from_numpy, examples.shuffled(int(context.node_config["partition-id"])))
    metrics = MetricRecord({"num-examples": 0, "steps": 0})
    for images, labels in zip(x.split(task.batch_size), y.split(task.batch_size), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        metrics["num-examples"] += len(labels)
        metrics["steps"] += 1
    reply = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@functools.cache
def _kept_by_actor(task: Task) -> tuple[torch.nn.Module, Examples]:
    torch.set_num_threads(1)
    return torch.nn.Sequential(*torch_models.layers(task)), Examples(task)
