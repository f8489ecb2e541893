"""A job's rounds with no run folder, for tests that compare backends."""

from tffdp.algorithms.round import federated_round


def trained(job):
    state, tallies = job.first_state(), []
    while state.round < job.plan.rounds:
        state, metrics = federated_round(job, state)
        tallies.append(metrics.tally)
    return state, tallies
