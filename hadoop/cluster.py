"""Run a command beside a real Hadoop cluster of one node: HDFS and YARN, from Maven Central.

Hadoop without Kerberos runs code for whoever can reach it, and some of its servers listen on every
interface whatever they are told. So the cluster and the command get a network of their own, which
has only loopback, and the cluster and its files are gone when the command ends.

It needs Linux with user namespaces, Java 17 and Maven.
"""

import argparse
import fcntl
import hashlib
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).absolute().parent
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"

NAME_NODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
# Each daemon, and what its log says when it is ready.
DAEMONS = {
    NAME_NODE: "processReport",
    "org.apache.hadoop.hdfs.server.datanode.DataNode": "Successfully sent block report",
    "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager": "Added node",
    "org.apache.hadoop.yarn.server.nodemanager.NodeManager": "Registered with ResourceManager",
}
START_SECONDS = 300

CONTAINER_MEGABYTES = 2048  # What a job of PyCASP's asks for. YARN's checks of memory are on.

# These make a JVM small and quick to start, and allow the reflection that Hadoop uses.
JAVA_OPTIONS = (
    "-Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData "
    "-Djava.net.preferIPv4Stack=true --add-opens=java.base/java.lang=ALL-UNNAMED"
)
LOGGING = """\
log4j.rootLogger=INFO,console
log4j.logger.org.apache.hadoop.util.NativeCodeLoader=ERROR
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.target=System.err
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d{yy/MM/dd HH:mm:ss} %p %c{2}: %m%n
"""


def sites(home: Path, n_tasks: int) -> dict[str, dict[str, object]]:
    """YARN has room for the job's master and for `n_tasks` tasks, each in a container."""
    classpath = f"{home}/etc,{home}/lib/*"
    return {
        "core": {
            "fs.defaultFS": "hdfs://localhost:9000",
            "hadoop.tmp.dir": home / "data",
            "ipc.client.connect.max.retries": 60,
        },
        "hdfs": {"dfs.replication": 1, "dfs.datanode.ipc.address": "localhost:9867"},
        "yarn": {
            "yarn.application.classpath": classpath,
            "yarn.resourcemanager.hostname": "localhost",
            "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
            "yarn.scheduler.capacity.root.queues": "default",
            "yarn.scheduler.capacity.root.default.capacity": 100,
            "yarn.nodemanager.aux-services": "mapreduce_shuffle",
            "yarn.nodemanager.disk-health-checker.enable": "false",
            "yarn.nodemanager.log-dirs": home / "logs/tasks",
            "yarn.nodemanager.resource.memory-mb": CONTAINER_MEGABYTES * (1 + n_tasks),
            "yarn.nodemanager.resource-monitor.interval-ms": 500,  # The tests' tasks are short.
            "yarn.nodemanager.admin-env": f"MALLOC_ARENA_MAX=4,JAVA_HOME={java_home()}",
        },
        "mapred": {
            "mapreduce.framework.name": "yarn",
            "mapreduce.application.classpath": classpath,
            "mapreduce.client.progressmonitor.pollinterval": 250,
            "mapreduce.map.java.opts": JAVA_OPTIONS,
            "yarn.app.mapreduce.am.command-opts": JAVA_OPTIONS,
            "yarn.app.mapreduce.am.resource.mb": CONTAINER_MEGABYTES,
            "yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms": 200,
        },
    }


def java_home() -> Path:
    return Path(shutil.which("java") or "").resolve().parent.parent


def fetch_jars() -> Path:
    """Once for each version of pom.xml, beside the virtual environments."""
    digest = hashlib.sha256((HERE / "pom.xml").read_bytes()).hexdigest()[:12]
    jars = HERE.parent / ".venv" / f"hadoop-{digest}"
    if not jars.exists():
        print("Fetching Hadoop ...", file=sys.stderr)
        draft = jars.with_suffix(".partial")
        options = "--quiet", "--batch-mode", "-DincludeScope=runtime", f"-DoutputDirectory={draft}"
        subprocess.run(["mvn", "--file", HERE, *options, COPY_JARS], check=True, stdout=sys.stderr)
        draft.rename(jars)
    return jars


def install(home: Path, jars: Path, n_tasks: int) -> None:
    # The daemons want folders for their web pages, which the jars on Maven Central lack.
    for folder in ("bin", "lib", "logs", "etc/webapps/hdfs", "etc/webapps/datanode"):
        (home / folder).mkdir(parents=True)
    shutil.copy(HERE / "hadoop", home / "bin")
    for jar in jars.iterdir():
        (home / "lib" / jar.name).symlink_to(jar)
    (home / "etc/java-options").write_text(JAVA_OPTIONS)
    (home / "etc/log4j.properties").write_text(LOGGING)
    for site, values in sites(home, n_tasks).items():
        root = ElementTree.Element("configuration")
        for name, value in values.items():
            entry = ElementTree.SubElement(root, "property")
            ElementTree.SubElement(entry, "name").text = name
            ElementTree.SubElement(entry, "value").text = str(value)
        ElementTree.ElementTree(root).write(home / f"etc/{site}-site.xml")


def isolation() -> list[str]:
    """The start of a command that runs in namespaces of its own, with or without being root."""
    for command in (UNSHARE, [*UNSHARE, "--map-root-user"]):
        if (tried := subprocess.run([*command, "true"], capture_output=True)).returncode == 0:
            return command
    sys.exit(f"{tried.stderr.decode().strip()}. Allow user namespaces, or run this as root.")


def raise_loopback() -> None:
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
    socket.sethostname("localhost")


def start(home: Path) -> None:
    hadoop, logs = home / "bin/hadoop", {}
    with (home / "logs/format").open("w") as log:
        subprocess.run([hadoop, NAME_NODE, "-format"], stdout=log, stderr=log, check=True)
    for name, sign in DAEMONS.items():
        path = home / "logs" / name.rpartition(".")[2]
        with path.open("w") as log:
            daemon = subprocess.Popen(
                [hadoop, name], stdout=log, stderr=log, start_new_session=True
            )
        logs[daemon] = path, sign
    deadline = time.monotonic() + START_SECONDS
    while logs := {d: (p, sign) for d, (p, sign) in logs.items() if sign not in p.read_text()}:
        for daemon, (path, _) in logs.items():
            if daemon.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{path.read_text()[-4000:]}\nThe {path.name} did not start.")
        time.sleep(0.2)


def main(command: list[str], tasks: int, home: Path | None) -> int:
    if home is None:
        if missing := [name for name in ("java", "mvn", "unshare") if not shutil.which(name)]:
            sys.exit(f"Install {' and '.join(missing)} first.")
        unshare = isolation()
        with tempfile.TemporaryDirectory(prefix="hadoop-") as folder:
            install(Path(folder), fetch_jars(), tasks)
            inside = [sys.executable, __file__, f"--home={folder}", "--", *command]
            return subprocess.call([*unshare, *inside])
    raise_loopback()
    os.environ |= {"HADOOP_HOME": str(home), "PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
    os.environ["LC_ALL"] = "C.UTF-8"
    start(home)
    print(f"HDFS and YARN are up. Their logs are in {home / 'logs'}.", file=sys.stderr)
    child = subprocess.Popen(command)
    while (ended := os.wait())[0] != child.pid:  # As process 1, this one inherits all orphans.
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", help="put -- before it")
    parser.add_argument("--tasks", type=int, default=2, help="how many run at once (default: 2)")
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    sys.exit(main(**vars(parser.parse_args())))
