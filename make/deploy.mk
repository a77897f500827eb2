.PHONY: redis compose lock-api trials
test: redis compose

redis:
	@docker/install-tool redis-server

compose:
	@docker/install-tool docker-compose

# `make trials ARGS="kill restart"` runs only those.
trials: .venv/installed-dev redis compose
	$(BIN)/python -m tests.slow.deployment $(ARGS)

# The API image's set. It runs before the recipe of `lock`, so it settles the widest set itself.
lock: lock-api
lock-api: .venv/installed-dev
	$(LOCK) pyproject.toml --group dev --group benchmarks -o requirements/benchmarks.lock $(ARGS)
	$(LOCK) packaging/slim/pyproject.toml --extra api -c requirements/benchmarks.lock \
		-o requirements/api.lock
