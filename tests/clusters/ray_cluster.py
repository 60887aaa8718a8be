"""A real two-node Ray in a sealed box, with token authentication and two fake GPUs on each node.
Each node also has a custom resource of its own name, n1 (the head) or n2.

No disk is shared but `home/shared`: each node keeps Ray's files in a mount that only it has, and the
nodes cannot see `home/user`, where the user works.
"""

import contextlib
import secrets
import tempfile
from pathlib import Path

from tests.clusters.box import Box
from tests.harness import wait_for

DASHBOARD = "http://127.0.0.1:8265"
HEAD = "127.0.0.2:6379"


class RayBox(Box):
    def __init__(self, home):
        super().__init__(home)
        home = self.home
        # Where each node mounts its own disk. The path must be short, since Ray's sockets lie below it.
        self.disk = Path(tempfile.mkdtemp(prefix="disk", dir="/tmp"))
        self.token, self.shared, self._joined = secrets.token_hex(32), home / "shared", 0
        for folder in (self.shared, home / "user", home / ".ray"):
            folder.mkdir(exist_ok=True)
        (home / ".ray" / "auth_token").write_text(self.token)
        # Without this file the dashboard asks cloud metadata servers, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    def close(self):
        super().close()
        self.disk.rmdir()

    def user(self, name, **env):
        """A working folder that the nodes cannot see, set up to use this cluster."""
        return self.site(self.home / "user" / name, **{"RAY_API_SERVER_ADDRESS": DASHBOARD} | env)

    def start(self, **node_env):
        self._node_env = node_env
        ports = ["--port=6379", "--dashboard-port=8265", "--min-worker-port=11000", "--max-worker-port=11999"]
        self._start("n1", "127.0.0.2", "--head", f"--temp-dir={self.disk}/ray", *ports)
        self.join()
        wait_for(lambda: self.site().execute("python", "-c", _READY).code == 0, pause=1)

    def join(self, **env):
        """Start n2, also after it was lost."""
        first, self._joined = 12000 + 1000 * self._joined, self._joined + 1
        ports = [f"--min-worker-port={first + 1}", f"--max-worker-port={first + 999}"]
        options = [f"--address={HEAD}", f"--dashboard-agent-listen-port={first}", *ports]
        self._start("n2", "127.0.0.3", *options, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", **env)

    def processes(self, *words):
        """The command lines, by pid, of the box's live processes that have all these words."""
        listing = self.site().execute("ps", "-e", "-ww", "-o", "pid=,stat=,args=").stdout
        rows = (line.split(None, 2) for line in listing.splitlines())
        return {
            int(pid): args for pid, state, args in rows if state[0] != "Z" and all(w in args for w in words)
        }

    def on_head(self, *command):
        (raylet,) = self.processes("raylet/raylet", "--node_ip_address=127.0.0.2")
        return self.site().execute("nsenter", "-t", raylet, "-m", "-u", *command)

    def kill(self, pid):
        assert self.site().execute("kill", "-KILL", pid).code == 0

    def set_free_memory(self, name, gib):
        """What that node is told it has left, of 16 GiB."""
        sizes = {"MemTotal": 16, "MemFree": gib, "MemAvailable": gib}
        sizes |= dict.fromkeys(
            ("Buffers", "Cached", "Shmem", "Active", "Inactive", "SwapTotal", "SwapFree"), 0
        )
        path = self.home / f"{name}.meminfo"
        with path.open("r+" if path.exists() else "w") as file:  # never empty, since Ray reads it at any time
            file.write("".join(f"{key}: {int(size * 2**20):12} kB\n" for key, size in sizes.items()))

    def _start(self, name, address, *options, **env):
        self.set_free_memory(name, 12)
        script = Path(__file__).with_name("ray.sh")
        command = ["unshare", "--uts", "--mount", "bash", script, self.home, self.disk, name, address]
        log = self.home / f"{name}.log"
        with log.open("a") as output:
            options = ["--num-cpus=4", "--num-gpus=2", f'--resources={{"{name}": 8}}', *options]
            env = _QUIET | self._node_env | env
            code = self.site().popen(*command, *options, env=env, stdout=output, stderr=output).wait(300)
        assert code == 0, log.read_text()


# Idle workers and metrics would take most of the tests' CPU time.
_QUIET = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}
_READY = f"from orchestrator.launch.ray.dashboard import Dashboard; assert len(Dashboard('{DASHBOARD}').nodes()) == 2"


@contextlib.contextmanager
def ray_cluster(home, **node_env):
    """`node_env` is added to both nodes' environment. Work in `box.user(NAME)`."""
    with RayBox(home) as box:
        box.start(**node_env)
        yield box
