.PHONY: chromium lint-web format-web
test: chromium node_modules/.installed
lint: lint-web

# Node from the system, or else the one that docker/install-tool put into .tools/.
NODE := PATH="$$PATH:$(CURDIR)/.tools/nodejs/bin"

chromium:
	@docker/install-tool chromium

lint-web: node_modules/.installed
	$(NODE) node_modules/.bin/biome ci --error-on-warnings

format-web: node_modules/.installed
	$(NODE) node_modules/.bin/biome check --write

node_modules/.installed: package-lock.json
	@docker/install-tool nodejs
	$(NODE) npm ci --silent --no-audit --no-fund
	@touch $@
