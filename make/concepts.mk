.PHONY: benchmark-concepts

# `make benchmark-concepts ARGS="alarms --model resnet50"`; also spread, cost and planted.
benchmark-concepts: .venv/installed-dev
	$(BIN)/python -m benchmarks quality.concept_tests $(or $(ARGS),spread) --data $(DATA)
