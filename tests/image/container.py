"""Pods as real containers, confined as their manifest says."""

from tests.lab.deploy.kubelet import ProcessPod

IMAGE = "localhost/edgeproxy:test"
PODMAN = ("podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none")


class ContainerPod(ProcessPod):
    def start(self, container):
        security = container["securityContext"]
        assert not security["privileged"] and self.spec["hostNetwork"]
        self._id = f"{self.node.lab.folder.name}-{self.name}-{container['name']}"
        resolv_conf = (self.node.lab.folder / "resolv.conf", "/etc/resolv.conf", True)
        memory = container.get("resources", {}).get("limits", {}).get("memory")
        # podman itself starts in the node's namespace, so that is the "host" here.
        options = [
            *(
                "--rm",
                "--pull=never",
                f"--name={self._id}",
                "--network=host",
                "--http-proxy=false",
            ),
            *("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096", f"--user={security['runAsUser']}"),
            *(f"--read-only={security['readOnlyRootFilesystem']}", "--read-only-tmpfs=false"),
            *["--security-opt=no-new-privileges"] * (not security["allowPrivilegeEscalation"]),
            *(f"--cap-drop={each}" for each in security["capabilities"]["drop"]),
            *(f"--cap-add={each}" for each in security["capabilities"].get("add", ())),
            *(f"--env={key}={value}" for key, value in self.environment(container).items()),
            *([f"--memory={memory.removesuffix('i')}"] if memory else []),
            *(
                f"--volume={source}:{target}:{'ro' if read_only else 'rw'}"
                for source, target, read_only in (*self.mounts(container), resolv_conf)
            ),
        ]
        command = container.get("command", ())
        options += [f"--entrypoint={each}" for each in command[:1]]
        return self.node.start(
            container["name"], *PODMAN, "run", *options, IMAGE, *command[1:], *container.get("args", ())
        )

    def exec(self, *command, user=0):
        return self.node.attempt(*PODMAN, "exec", f"--user={user}", self._id, *command)

    def stop(self):
        grace = self.spec["terminationGracePeriodSeconds"]
        self.node.attempt(*PODMAN, "stop", "--ignore", f"--time={grace}", self._id)
        self.process.popen.wait(60)
