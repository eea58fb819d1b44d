import pytest

import hybrid as hy


@pytest.fixture(autouse=True)
def pin_library_tasks(monkeypatch):
    """These tests are of the libraries themselves, which an optimised plan might replace."""
    add = hy.TaskGraph.library_task

    def library_task(self, name, op, /, *args, **keywords):
        return add(self, name, op, *args, **keywords).pin(name)

    monkeypatch.setattr(hy.TaskGraph, "library_task", library_task)
