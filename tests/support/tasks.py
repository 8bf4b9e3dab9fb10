"""A task for any function."""

from probestack.cluster.workers import Task


def call(function, *arguments):
    # A local class is sent by value, so a worker need not be able to import the tests.
    class Call(Task):
        def run(self, report):
            return function(*arguments)

    return Call()
