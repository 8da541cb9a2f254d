"""DBOS, whose steps in a workflow do the job of a durable tool's nested calls."""

from dbos import DBOS

from ..runtimes import Threads
from . import BaseAdapter


class Adapter(BaseAdapter):
    runtime = Threads

    def define(self):
        quiet = {"enable_otlp": False, "run_admin_server": False, "log_level": "ERROR"}
        DBOS(config={"name": "bench", "system_database_url": self.database, **quiet})

        @DBOS.step()
        def count(n):
            self.script.tool_log.append(n)
            return n + 1

        @DBOS.workflow()
        def count_up():
            n = 0
            for _ in range(self.workload.nested):
                n = count(n)
            return n

        self.workflow = count_up

    async def connect(self):
        DBOS.launch()
        self.stack.callback(DBOS.destroy)

    async def run(self):
        return str(self.workflow())


FEATURES = {"nested": Adapter}
