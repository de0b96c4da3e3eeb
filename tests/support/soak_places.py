"""Where the soak's jobs run and keep their files, and how they are killed there. Each place makes one fault a call."""

import os
import re
import shutil
import signal
import time
from contextlib import closing, contextmanager

import cluster
import object_store
from harness import wait_for

# A signal, and whether it reaches the children too, as one from a terminal or a job scheduler does.
KILLS = [
    (signal.SIGKILL, True),
    (signal.SIGKILL, True),
    (signal.SIGKILL, False),
    (signal.SIGTERM, True),
    (signal.SIGTERM, False),
    (signal.SIGINT, True),
]


class Disk:
    """A job on this machine, with its run in `FOLDER/out` and its cache, which shares the faults, in `FOLDER/cache`."""

    needs = None  # what this machine lacks for it

    def __init__(self, cli, generator, counts):
        self.cli, self.generator, self.counts = cli, generator, counts
        self.environment, self.prepare = {}, None

    @contextmanager
    def opened(self):
        """Run the servers that it needs."""
        yield

    def extra_keys(self, case):
        return ""

    def location(self, folder):
        return f"{folder}/out"

    def files(self, folder):
        """The names within the run or sweep. Unlike `rglob`, `walk` bears a folder that a live job removes."""
        out = folder / "out"
        return [os.path.relpath(f"{parent}/{name}", out) for parent, _, names in os.walk(out) for name in names]

    def outcome(self, folder):
        """A local folder with the run or sweep."""
        return folder / "out"

    def start(self, case, folder):
        """Either of the two commands that go on with it."""
        if {"config.yaml", "sweep.json"} & set(self.files(folder)) and self.generator.random() < 0.5:
            command = f"resume {self.location(folder)}"
        else:
            command = f"{case.command} {self.extra_keys(case)} run.dir={self.location(folder)} run.resume=true"
        environment = self.environment | {"TRAINER_CACHE": f"{folder}/cache"}
        return self.cli.start(command, env=environment, prepare=self.prepare)

    @contextmanager
    def losing_nothing(self, case, folder):
        """Start the job. Once it has ended, no process may be left, and no checkpoint lost."""
        before, job = self.newest_checkpoints(folder), self.start(case, folder)
        wait_for(lambda: job.family() or job.status is not None)
        yield job
        job.wait()
        wait_for(lambda: not job.family(), timeout=30)
        assert "Traceback" not in job.out + job.err, job.out + job.err
        after = self.newest_checkpoints(folder)
        assert all(after[run] >= step for run, step in before.items()), (before, after)

    def newest_checkpoints(self, folder):
        whole = (re.fullmatch(r"([\w/]*)checkpoints/step-(\d+)/manifest.json", name) for name in self.files(folder))
        return dict(sorted(match.groups() for match in whole if match))

    def kill_once(self, case, folder):
        """Start the job and kill it. Returns False if it finished first."""
        number, whole_group = self.generator.choice(KILLS)
        with self.losing_nothing(case, folder) as job:
            self.wait_for_a_moment(case, job)
            job.signal(number, whole_group)
        if job.status == 0:
            return False
        assert job.status in (-number, 128 + number), f"{number.name} gave {job.status}:\n{job.out}{job.err}"
        self.counts[f"by {number.name}"] += 1
        self.counts["within a save"] += any(folder.rglob(".partial"))
        return True

    def wait_for_a_moment(self, case, job):
        time.sleep(self.generator.uniform(0.02, 0.5 * case.seconds))

    def finish(self, case, folder):
        self.start(case, folder).wait(0)


class Bucket(Disk):
    """A run in object storage. After every other kill or so, the machine's own copy is lost too."""

    needs = None if object_store.find_server() else "SeaweedFS (`weed`)"

    @contextmanager
    def opened(self):
        (self.cli.folder / "s3").mkdir()
        with closing(object_store.Server(self.cli.folder / "s3")) as server, closing(object_store.Gate(server)) as gate:
            server.make_bucket("bucket")
            self.client, self.gate, self.environment = server.client(), gate, gate.environment
            yield

    def location(self, folder):
        return f"s3://bucket/{folder.name}"

    def files(self, folder):
        return [name.removeprefix(f"bucket/{folder.name}/") for name in self.client.find(f"bucket/{folder.name}")]

    def outcome(self, folder):
        self.client.get(f"bucket/{folder.name}/", f"{folder}/downloaded/", recursive=True)
        return folder / "downloaded"

    def kill_once(self, case, folder):
        if not super().kill_once(case, folder):
            return False
        names = self.files(folder)
        checkpoints = {name.rpartition("/")[0] for name in names if "/step-" in name}
        self.counts["within an upload"] += any(f"{name}/manifest.json" not in names for name in checkpoints)
        if self.generator.random() < 0.5:
            shutil.rmtree(folder, ignore_errors=True)
            self.counts["with the local copy lost"] += 1
            for name in names:
                if name.startswith(".leases/"):  # which spares the next job the 12 seconds that it takes to expire
                    self.client.rm_file(f"bucket/{folder.name}/{name}")
        return True

    def wait_for_a_moment(self, case, job):
        """Uploads are brief, so most moments are counted in requests and not in seconds."""
        if self.generator.random() < 0.25:
            time.sleep(self.generator.uniform(0.02, 1 + case.seconds))
        else:
            moment = self.gate.writes + self.generator.randint(1, 16)
            wait_for(lambda: self.gate.writes >= moment or job.status is not None)


class Slurm(Disk):
    """A batch job that is cancelled, killed, requeued or told that its time is up. Its terminal is ended too."""

    needs = None if cluster.is_possible() else "Slurm, munge, and root"
    FAULTS = (
        ("cancelled on Slurm", "scancel {job}"),
        ("killed on Slurm", "scancel --signal=KILL {job}.0"),
        ("out of time on Slurm", "scancel --batch --signal=USR1 {job}"),
        ("requeued on Slurm", "scontrol requeue {job}"),
    )

    @contextmanager
    def opened(self):
        (self.cli.folder / "slurm").mkdir()
        with closing(cluster.Cluster(self.cli.folder / "slurm")) as self.slurm:
            self.slurm.start()
            self.environment, self.prepare = self.slurm.environment, self.slurm.enter
            try:
                yield
            finally:
                self.slurm.cancel_all()

    def extra_keys(self, case):
        return f"launcher=slurm launcher.nodes={case.replicas if case.verb == 'run' else 1}"

    def start(self, case, folder):
        """A job that has been requeued is let start, and is followed."""
        for job in self._jobs("PENDING"):
            self.slurm.start_again_now(job)
        if self._jobs("PENDING,RUNNING"):
            return self.cli.start(f"resume {self.location(folder)}", env=self.environment, prepare=self.prepare)
        return super().start(case, folder)

    def kill_once(self, case, folder):
        name, command = self.generator.choice(self.FAULTS)
        with self.losing_nothing(case, folder) as terminal:
            job = self._wait_for_a_job(case, folder, terminal)
            if job:
                self.slurm(command.format(job=job))
                wait_for(lambda: job not in self._jobs("RUNNING,COMPLETING"))
            terminal.signal(self.generator.choice([signal.SIGINT, signal.SIGKILL]), whole_group=True)
        if not job or self.slurm(f"squeue --noheader --states=all --jobs={job} --format=%T") == "COMPLETED":
            return False
        self.counts[name] += 1
        return True

    def finish(self, case, folder):
        """Twice, since the first command may only follow the rest of an array of which one job was cancelled."""
        if self.start(case, folder).wait().status != 0:
            super().finish(case, folder)

    def _wait_for_a_job(self, case, folder, terminal):
        """One that runs, at a moment while it starts or, more often, while it trains. None if all have finished."""
        wait_for(lambda: self.slurm("squeue --noheader --steps --format=%i").count(".0") or terminal.status is not None)
        if self.generator.random() < 0.25:
            time.sleep(self.generator.uniform(0, 2))
        else:
            before = self.newest_checkpoints(folder)
            wait_for(lambda: self.newest_checkpoints(folder) != before or terminal.status is not None)
            time.sleep(self.generator.uniform(0, 0.2 * case.seconds))
        return self.generator.choice(self._jobs("RUNNING") or [None])

    def _jobs(self, states):
        return self.slurm(f"squeue --noheader --array --states={states} --format=%i").split()
