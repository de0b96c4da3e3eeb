"""A real S3 server, SeaweedFS, on loopback. Its clients get made-up credentials and no other address."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from harness import free_ports

KEY, SECRET = "made-up-key", "made-up-secret"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_server():
    return shutil.which("weed")


def client_environment(port):
    address = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": address,
        "AWS_ENDPOINT_URL_S3": address,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self.environment = client_environment(self.ports["s3.port"])
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = [f"-{name}={port}" for name, port in self.ports.items()]
        options += "-ip=127.0.0.1 -dir=. -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false".split()
        options += "-master.peers=none -master.volumeSizeLimitMB=64 -volume.max=0 -volume.minFreeSpace=0".split()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen([find_server(), "server", *options], cwd=folder, stdout=log, stderr=log)

    def client(self):
        import s3fs

        options = {"endpoint_url": self.environment["AWS_ENDPOINT_URL"], "use_listings_cache": False}
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, client_kwargs={"region_name": "us-east-1"}, **options)

    def make_bucket(self, name):
        """Waits until the server takes objects."""
        deadline = time.monotonic() + 90
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
                self.client().makedirs(name, exist_ok=True)
                self.client().pipe_file(f"{name}/first", b"." * 10_000)
                return
            except OSError:
                assert time.monotonic() < deadline and self.process.poll() is None, (self.folder / "log").read_text()
                time.sleep(0.2)

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        for port in self.ports.values():  # it keeps a socket file for each, and has no option for where
            for file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                file.unlink()


class Gate:
    """Stands between a job and the server, and can cut the line in the middle of an upload."""

    def __init__(self, server):
        self.target = ("127.0.0.1", server.ports["s3.port"])
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.environment = client_environment(self.listener.getsockname()[1])
        self.is_open = True
        self.closes_on = None  # bytes, at the first request that holds which it closes
        self.writes = 0  # the requests so far that change the store
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(self.target)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.writes += data.startswith((b"PUT ", b"DELETE "))
                if self.closes_on and self.closes_on in data:
                    self.is_open, self.closes_on = False, None
                if not self.is_open:
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
