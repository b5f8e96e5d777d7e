# Every target installs what it needs: Debian packages, a virtual environment, and Kubernetes' programs.

PYTHON ?= python3
BIN := .venv/bin
# Lab tests mostly wait for other processes, so there are more workers than cores.
WORKERS ?= 4
SECONDS ?= 60
ARCHITECTURES ?= amd64 arm64 armv7
SOAK := tests/lab/soak/test_soak.py
UNTIDY := $(SOAK) tests/lab/untidy

DEMO_PACKAGES := iproute2 nftables util-linux curl bind9-dnsutils wireguard-go wireguard-tools
TEST_PACKAGES := $(DEMO_PACKAGES) conntrack gcc git iptables iputils-ping keepalived libc6-dev musl-tools \
	openssl procps prometheus systemd
TEST_PACKAGES += arptables containernetworking-plugins dbus-daemon dnsmasq-base python3-firewall python3-nftables
BPF_PACKAGES := clang-14 gcc libbpf-dev llvm-14
TEST_PACKAGES += $(BPF_PACKAGES) ethtool
IMAGE_PACKAGES := buildah mmdebstrap podman runc
CLUSTER_PACKAGES := containerd containernetworking-plugins runc
CROSS_PACKAGES := arch-test buildah mmdebstrap qemu-user-static
VM_PACKAGES := cpio e2fsprogs kmod mmdebstrap qemu-system-x86
PERF_PACKAGES := dnsperf iperf3 unbound
PERF_PATH = $(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/bin

.PHONY: demo test lint format test-cluster test-image fuzz soak test-untidy perf perf-quick lock clean test-setup
.PHONY: bpf image test-lowest test-vm test-vm-x86 vm-setup cluster-setup test-kubeedge perf-kubeedge kubeedge-setup

demo: .venv/agent
	@.ci/install-packages $(DEMO_PACKAGES)
	@$(BIN)/edgeproxy demo $(ARGS)

test: lint test-setup
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m "not long" $(addprefix --ignore=,$(UNTIDY)) \
		tests/quick tests/lab tests/fuzz $(ARGS)

test-untidy: test-setup
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m "not long" $(UNTIDY) $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/development
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test-cluster: cluster-setup
	tests/cluster/images/build.sh
	$(BIN)/pytest -q tests/cluster $(ARGS)

cluster-setup: test-setup
	@.ci/install-packages $(IMAGE_PACKAGES) $(CLUSTER_PACKAGES)

test-image: test-cluster

# KUBEEDGE is a folder with KubeEdge's own cloudcore and edgecore.
test-kubeedge: kubeedge-setup
	KUBEEDGE="$(abspath $(KUBEEDGE))" $(BIN)/pytest -q tests/lab/kubeedge $(ARGS)

perf-kubeedge: kubeedge-setup
	PATH="$(PERF_PATH)" $(BIN)/python -m perf.kubeedge "$(abspath $(KUBEEDGE))" $(ARGS)

kubeedge-setup: test-setup
	@test -x "$(KUBEEDGE)/cloudcore" -a -x "$(KUBEEDGE)/edgecore" || \
		{ echo "Set KUBEEDGE to a folder that holds the programs cloudcore and edgecore."; exit 1; }

image:
	@.ci/install-packages $(CROSS_PACKAGES)
	daemonset/build-images.sh $(ARCHITECTURES)

test-lowest: test-setup
	tests/lowest.sh $(ARGS)

# With ARGS, only the tests that it names run, in the x86-64 guest.
test-vm: test-vm-x86
ifndef ARGS
	$(BIN)/python -m tests.vm --debian 11
	$(MAKE) image ARCHITECTURES="arm64 armv7"
	@.ci/install-packages qemu-system-arm
	$(BIN)/python -m tests.vm --image arm64
	$(BIN)/python -m tests.vm --image armv7
endif

test-vm-x86: vm-setup
ifndef ARGS
	$(BIN)/pytest -q tests/vm
endif
	$(BIN)/python -m tests.vm $(ARGS)

vm-setup: test-setup
	@.ci/install-packages $(VM_PACKAGES)
	@$(BIN)/python -m tests.vm.debian

fuzz: .venv/development
	$(BIN)/python tests/fuzz/run.py --seconds $(SECONDS)

soak: test-setup
	SOAK_SECONDS=$(SECONDS) SOAK_SEED=$(SEED) $(BIN)/pytest -q -s --timeout 0 $(SOAK)
	$(BIN)/pytest -q -n 3 -m long tests/lab
soak: SECONDS = 600
soak: SEED ?= $(shell date +%s)

perf perf-quick: test-setup
	@.ci/install-packages $(PERF_PACKAGES)
	PATH="$(PERF_PATH)" $(BIN)/python -m perf $(if $(filter perf-quick,$@),--quick) $(ARGS)

bpf:
	@.ci/install-packages $(BPF_PACKAGES)
	edgeproxy/kernel_dns/build.sh

lock: .venv/development
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --extra dev --no-annotate --no-header --python-version 3.11 \
		pyproject.toml -o requirements-dev.txt

clean:
	rm -rf .venv .tools build dist

test-setup: .venv/development .tools/installed .tools/firewalls
	@.ci/install-packages $(TEST_PACKAGES)
	@# Compiled, as an installed agent is, even where Python is told to write no bytecode.
	@$(BIN)/python -m compileall -q edgeproxy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "edgeproxy needs Python 3.11: set PYTHON=")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install-packages python3-venv
	$(PYTHON) -m venv .venv

.venv/agent: pyproject.toml requirements-dev.txt | $(BIN)/pip
	@echo "Installing edgeproxy and its libraries into .venv"
	@$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	@touch $@

.venv/development: .venv/agent
	@echo "Installing the development tools of requirements-dev.txt into .venv"
	@$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@

.tools/installed: tests/install_tools.py | .venv/development
	@$(BIN)/python $< $(CURDIR)/.tools
	@touch $@

.tools/firewalls: | .tools/installed
	@.ci/unpack-packages $(CURDIR)/$@ firewalld ufw
