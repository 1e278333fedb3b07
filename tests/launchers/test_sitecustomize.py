"""What each Python process of a launched job does first."""

import os
import subprocess

from airflow_torchx.launchers.base import node_files


def test_rays_dashboard_alone_gets_the_home_that_keeps_it_from_probing_and_a_sites_own_hook_still_runs(
    tmp_path, node_python
):
    show = "import os; print(os.environ['HOME'])"
    files = {f"ours/{name}": text for name, text in node_files("sitecustomize.py", "torchx_in_ray.py").items()}
    files.update({"site/sitecustomize.py": "print('site')", "ray/dashboard.py": show, "ray/worker.py": show})
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {
        "PYTHONPATH": f"{tmp_path}/ours{os.pathsep}{tmp_path}/site",
        "HOME": "/user",
        "TORCHX_RAY_FOLDER": "/private",
    }
    printed = [
        subprocess.check_output([node_python, tmp_path / "ray" / name], env=env, text=True).split()
        for name in ("dashboard.py", "worker.py")
    ]
    assert printed == [["site", "/private"], ["site", "/user"]]
