"""Stands in for the kubelet and for a Service. Only for use inside namespaces of the test's own.

A pod has its own network, PID, mount and host-name namespaces, the template's user, volumes and environment, and a
read-only root that holds this Python and this source in place of the image.
"""

import base64
import contextlib
import itertools
import os
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.chart import ROOT, run
from tests.support.serving import until

NODE, HEAD = "192.0.2.254", "192.0.2.1"
# Every Python process of a pod notes the hosts that it looks up or connects to.
SITECUSTOMIZE = """
import sys

def note(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        with open("/tmp/contacts", "a") as contacts:
            print(arguments[event == "socket.connect"], file=contacts)

sys.addaudithook(note)
"""


class Node:
    def __init__(self, folder, claims):
        """`claims` has a folder for each PersistentVolumeClaim. The first pod must be the head."""
        self.folder, self.claims, self.pods = folder, claims, []
        run("sh", "-ec", "mkdir -p /run/netns; mount -t tmpfs none /run/netns; ip link add pods type bridge")
        run("sh", "-ec", f"ip addr add {NODE}/24 dev pods; ip link set pods up")

    def start(self, template, objects):
        number = len(self.pods) + 1
        name, address = f"pod{number}", f"192.0.2.{number}"
        cabling = f"""ip netns add {name}; ip link add {name} type veth peer name eth0 netns {name}
            ip link set {name} master pods up; ip -n {name} addr add {address}/24 dev eth0
            ip -n {name} link set lo up; ip -n {name} link set eth0 up"""
        run("sh", "-ec", cabling)
        self.pods.append(Pod(self.folder / name, address, template["spec"], objects, self.claims))
        return self.pods[-1]


class Pod:
    def __init__(self, folder, address, spec, objects, claims):
        self.folder, self.address, self._spec = folder, address, spec
        (self._container,) = spec["containers"]
        self._user = "{runAsUser}:{runAsGroup}".format(**spec["securityContext"])
        self._root = folder / "root"
        self._root.mkdir(parents=True)
        script = [*self._image(), *self._volumes(objects, claims), f"mount -o remount,ro {self._root}"]
        environment = [f"{name}={value}" for name, value in self._environment(objects).items()]
        command = "env", "-i", *environment, *self._container["command"], *self._container["args"]
        # The shell stays as process 1, like the pause container, and the pod's other processes end with it.
        script += [
            f"hostname {folder.name}",
            shlex.join(["chroot", "--userspec", self._user, str(self._root), *command]),
        ]
        isolated = "nsenter", f"--net=/run/netns/{folder.name}", "unshare", "--pid", "--mount", "--uts", "--kill-child"
        with (folder / "log").open("w") as log:
            script = "\n".join([*script, "exit"])
            self.process = subprocess.Popen([*isolated, "sh", "-ec", script], stdout=log, stderr=log)

    def _image(self):
        files = {
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {self.folder.name}\n{HEAD} trial-head-svc\n",
            "etc/passwd": f"shardline:x:{self._user}::/home/shardline:/bin/sh\n",
            "etc/nsswitch.conf": "hosts: files\n",
            "site/sitecustomize.py": SITECUSTOMIZE,
        }
        yield f"mount -t tmpfs -o mode=755 none {self._root}; cd {self._root}; mkdir etc site proc dev sys"
        yield "mount -t proc none proc; mount --rbind /dev dev; mount --rbind /sys sys"
        yield from (f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items())
        shared = filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", sys.base_prefix])
        for source, target in {**{path: path for path in shared}, sys.prefix: sys.prefix, ROOT: "/source"}.items():
            yield f"mkdir -p .{target}; mount --bind -o ro {source} .{target}"
        yield "cp /etc/ld.so.cache etc"

    def _volumes(self, objects, claims):
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            volume, source = volumes[mount["name"]], self.folder / mount["name"]
            source.mkdir()
            if claim := volume.get("persistentVolumeClaim"):
                source = claims[claim["claimName"]]
            elif config := volume.get("configMap"):
                for name, text in objects["ConfigMap", config["name"]]["data"].items():
                    (source / name).write_text(text)
            elif volume["emptyDir"].get("medium") == "Memory":
                yield f"mount -t tmpfs -o size={volume['emptyDir']['sizeLimit'].removesuffix('i')} none {source}"
            yield f"chown -R {self._user} {source}"
            yield f"mkdir -p .{mount['mountPath']}; mount --bind {source} .{mount['mountPath']}"

    def _environment(self, objects):
        found = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": "/source/src:/site"}
        for each in self._container["env"]:
            match each:
                case {"value": value}:
                    found[each["name"]] = value
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    found[each["name"]] = self.address
                case {"valueFrom": {"secretKeyRef": reference}}:
                    data = objects["Secret", reference["name"]]["data"]
                    if reference["key"] in data or not reference.get("optional"):
                        found[each["name"]] = base64.b64decode(data[reference["key"]]).decode()
                case _:
                    raise NotImplementedError(each)
        return found

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def contacts(self):
        path = self.folder / "tmp/contacts"
        return set(path.read_text().splitlines()) if path.exists() else set()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def passes(self, probe):
        assert self.process.poll() is None, self.log
        probe = self._container[probe]
        with contextlib.suppress(OSError, grpc.RpcError):
            if "tcpSocket" in probe:
                socket.create_connection((self.address, probe["tcpSocket"]["port"]), 5).close()
                return True
            options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
            with grpc.insecure_channel(f"{self.address}:{probe['grpc']['port']}", options) as channel:
                request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=probe["timeoutSeconds"])
                return reply.status == reply.SERVING
        return False

    def until_ready(self):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            until(lambda probe=probe: self.passes(probe), 240)
        return self

    def delete(self):
        """Returns the container's exit status."""
        run(*self._container["lifecycle"]["preStop"]["exec"]["command"])
        (pause,) = psutil.Process(self.process.pid).children()
        min(pause.children(), key=psutil.Process.create_time).terminate()
        return self.process.wait(self._spec["terminationGracePeriodSeconds"])


class Service:
    """Like kube-proxy, it chooses a pod for each new connection, and leaves the open ones where they are."""

    def __init__(self, pod, port):
        self.pod, self._port = pod, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection((self.pod.address, self._port))
            for pair in itertools.permutations(ends):
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
