"""A pytest plugin: the controller hands out work only once the worker has gone."""

import time

import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node):
    deadline = time.monotonic() + 60
    while not node.channel.isclosed() and time.monotonic() < deadline:
        time.sleep(0.05)
