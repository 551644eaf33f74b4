PYTHON ?= python3
BIN := .venv/bin

# What TrajCache runs on, and what pyfuse3 needs to build.
PACKAGES := fuse3 libfuse3-dev pkg-config bubblewrap libseccomp2 slirp4netns \
	gcc libc6-dev python3-dev python3-venv ca-certificates
TEST_PACKAGES := attr b3sum curl e2fsprogs git iproute2 jq libcap2-bin openssl procps sqlite3 tmux \
	uuid-runtime zstd
BENCH_PACKAGES := buildah debootstrap fuse-overlayfs ostree podman runc zstd

.PHONY: install demo test lint stubs adapter bench packages

install: .venv/installed
	@echo "Run '. $(BIN)/activate' to put trajctl and trajcached on your PATH."

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	@.ci/need $(TEST_PACKAGES)
	$(BIN)/pytest -q -n 4 --dist loadfile $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check -q .
	$(BIN)/mypy
	$(BIN)/python proto/generate.py --check

stubs: .venv/installed-dev
	$(BIN)/python proto/generate.py

adapter: .venv/installed
	cd examples && ../$(BIN)/trajctl doctor --backend remote_backend:ServiceBackend

bench: .venv/installed-dev
	@.ci/need $(BENCH_PACKAGES)
	@# As pip does when it installs a wheel.
	@$(BIN)/python -m compileall -q client daemon fusefs
	$(BIN)/python -m benchmarks $(ONLY)

packages:
	@.ci/need $(PACKAGES)
	@# fusermount3 needs it, and a system that has never booted lacks it.
	@[ -e /etc/mtab ] || [ ! -w /etc ] || ln -s ../proc/self/mounts /etc/mtab

$(BIN)/python: | packages
	@echo "Making a virtual environment in .venv"
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python packages
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python packages
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/installed
