"""Custom backends, as a company would write them. They keep everything in files, and nothing in Airflow's tables."""

import json
import os
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.state import BaseStoreBackend as WorkerBackend
from airflow.state.metastore import MetastoreBackend


def file_for(*name):
    return Path(os.environ["AIRFLOW_HOME"], f"kept-{sha256(repr(name).encode()).hexdigest()}")


def write(file, text):
    new = file.with_suffix(f".{uuid4().hex}")
    new.write_text(text)
    return str(new.replace(file))


class ServerStore(MetastoreBackend):
    def get(self, scope, key, **_):
        return file_for(scope, key).read_text() if file_for(scope, key).exists() else None

    def set(self, scope, key, value, **_):
        write(file_for(scope, key), value)

    async def aget(self, scope, key, **_):
        return self.get(scope, key)

    async def aset(self, scope, key, value, **_):
        self.set(scope, key, value)


class WorkerStore(WorkerBackend):
    get = set = delete = clear = aget = aset = adelete = aclear = None

    def serialize_task_state_store_to_ref(self, *, value, key, scope):
        return write(file_for("value", scope, key), json.dumps(value))

    def deserialize_task_state_store_from_ref(self, stored):
        return json.loads(Path(stored).read_text())


class XCom(BaseXCom):
    @staticmethod
    def serialize_value(value, **_):
        return write(file_for(uuid4()), json.dumps(value))

    @staticmethod
    def deserialize_value(result):
        return json.loads(Path(result.value).read_text())
