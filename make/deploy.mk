.PHONY: redis compose lock-images trials check-images check-kubernetes
test: redis compose

redis:
	@docker/install-tool redis-server

compose:
	@docker/install-tool docker-compose

# `make trials ARGS="kill restart"` runs only those.
trials: .venv/installed-dev redis compose
	$(BIN)/python -m tests.slow.deployment $(ARGS)

# As root. With no BASE=IMAGE, the base image is made from Debian's packages.
# BUILD_FLAGS are added to `buildah build`.
check-images: .venv/installed-dev redis compose
	@docker/install-tool buildah
	$(if $(BASE),,buildah inspect --type image tokencx-base > /dev/null 2>&1 || docker/make-base tokencx-base)
	BASE=$(or $(BASE),localhost/tokencx-base) $(BIN)/python -m tests.slow.deployment images

check-kubernetes: .venv/installed-dev
	@docker/install-tool kube-apiserver
	$(BIN)/python -m tests.slow.deployment kubernetes

# The images' sets. This runs before the recipe of `lock`, so it resolves the widest set itself.
lock: lock-images
lock-images: .venv/installed-dev
	$(LOCK) pyproject.toml --group dev --group benchmarks -o requirements/benchmarks.lock $(ARGS)
	$(LOCK) packaging/slim/pyproject.toml --extra api --extra s3 -c requirements/benchmarks.lock \
		-o requirements/api.lock
	$(LOCK) pyproject.toml --extra s3 --extra sam --extra siglip -c requirements/benchmarks.lock \
		-o requirements/worker.lock
