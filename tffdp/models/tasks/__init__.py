"""The tasks, by the name that a data set gives. A task knows what the labels mean."""

from tffdp.data import FederatedData
from tffdp.errors import one_of
from tffdp.models.tasks.classification import Classification
from tffdp.models.tasks.interface import Task
from tffdp.models.tasks.next_token import NextToken
from tffdp.models.tasks.regression import Regression

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "regression": Regression(),
    "next-token": NextToken(),
}


def task_of(data: FederatedData) -> Task:
    return TASKS[one_of("task", data.task, TASKS)]
