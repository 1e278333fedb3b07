from airflow_torchx.runtime import transfer


def test_an_output_is_copied_whole_though_its_absence_and_then_its_size_were_cached(cached_disk):
    def sizes():
        files = transfer.list_files([str(cached_disk.client)], "model", True)["files"]
        return {name: file["size"] for name, file in files.items()}

    assert sizes() == {}
    (cached_disk.server / "model").mkdir()
    (cached_disk.server / "model/weights").write_text("half")
    assert sizes() == {"weights": 4}
    (cached_disk.server / "model/weights").write_text("the whole")
    (cached_disk.server / "model/config").write_text("{}")
    assert sizes() == {"config": 2, "weights": 9}
