"""A real S3 server on loopback: SeaweedFS, behind a TCP proxy that can simulate an outage."""

import contextlib
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from pathlib import Path

from pyarrow import fs

from tests.broker import find_free_ports

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-s3cret-key-5d1e"
_BUCKET, _REGION = "runs", "us-east-1"
_START_TIMEOUT_SECONDS = 120


class S3UnavailableError(Exception):
    """SeaweedFS is not installed."""


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            for peer in peers:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if self.server.is_down or not (data := source.recv(1 << 16)):
                        return
                    peers[source].sendall(data)


class S3Server:
    """Has one bucket. Clients take its address and credentials from `environment`."""

    def __init__(self, directory: Path):
        self._directory, self._program = directory, shutil.which("weed")
        if not self._program:
            raise S3UnavailableError(
                "The S3 tests need SeaweedFS's `weed` on PATH: conda-forge has it as seaweedfs."
            )
        directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._proxy = stack.enter_context(
                socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler)
            )
            self._proxy.daemon_threads, self._proxy.is_down = True, False
            self._proxy.target = ("127.0.0.1", self._launch_process(stack))
            threading.Thread(target=self._proxy.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(self._proxy.shutdown)
            self.environment = {
                "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self._proxy.server_address[1]}",
                "AWS_REGION": _REGION,
                "AWS_ACCESS_KEY_ID": ACCESS_KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            self._create_bucket()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def create_url(self):
        """Return the URL of a run directory that no other test uses."""
        return f"s3://{_BUCKET}/{uuid.uuid4().hex[:8]}/run"

    def download_directory(self, url, target):
        target.mkdir()
        fs.copy_files(url.removeprefix("s3://"), str(target), self.filesystem, fs.LocalFileSystem())
        return target

    @contextlib.contextmanager
    def simulate_outage(self):
        """Drop every connection of the clients until the block ends. `filesystem` bypasses the proxy."""
        self._proxy.is_down = True
        try:
            yield
        finally:
            self._proxy.is_down = False

    def _launch_process(self, stack):
        """Start the server, and return its S3 port."""
        identity = {
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin"],
        }
        (self._directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{suffix}" for part in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
        ]
        ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        options = ports | {
            "dir": self._directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.electionTimeout": "1s",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [self._program, "server", *(f"-{name}={value}" for name, value in options.items())]
        environment = {"HOME": self._directory, "AWS_EC2_METADATA_DISABLED": "true"}
        with (self._directory / "server.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._directory, env=environment)
        stack.callback(process.wait)
        stack.callback(process.kill)
        return ports["s3.port"]

    def _create_bucket(self):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.filesystem = fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region=_REGION,
            endpoint_override=f"http://127.0.0.1:{self._proxy.target[1]}",
            allow_bucket_creation=True,
        )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.filesystem.create_dir(_BUCKET)
                with self.filesystem.open_output_stream(f"{_BUCKET}/ready") as file:
                    file.write(b"ready")
                return
            time.sleep(0.2)
        raise RuntimeError(
            f"SeaweedFS did not start:\n{(self._directory / 'server.log').read_text()[-2000:]}"
        )
