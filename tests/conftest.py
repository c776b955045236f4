import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import pytest

from tests import views


@pytest.fixture(params=views.ALL, ids=lambda view: view.__name__)
def view(request):
    """`view(loader, steps, state=None)` gives stacked NumPy `(batches, masks)`."""
    return request.param


@pytest.fixture(params=[0, 1], ids=["threads", "workers"])
def workers(request):
    return request.param
