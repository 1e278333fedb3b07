import pytest

from tests.backends.ray.harness import Ray


@pytest.fixture(scope="module")
def ray(ray_lab):
    cluster = Ray(ray_lab)
    yield cluster
    for job in cluster.jobs:
        if not job.status().ended:
            job.cancel()
