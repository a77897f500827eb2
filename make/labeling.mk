# Tests against the real labeling tools. Each tool gets an environment of its own under .tools/:
# Label Studio pins its own Redis client, FiftyOne brings a web stack, and LabelMe is GPL.
.PHONY: test-label-studio test-fiftyone test-labelme benchmark-threshold benchmark-regions \
	benchmark-outlines
REAL_TOOL_TEST := REAL_TOOLS=1 $(BIN)/pytest

test-label-studio: .tools/label-studio/installed
	$(REAL_TOOL_TEST) tests/labeling/real/test_label_studio.py $(ARGS)

test-fiftyone: .tools/fiftyone/installed .tools/mongodb/bin/mongod
	$(REAL_TOOL_TEST) tests/labeling/real/test_fiftyone.py $(ARGS)

test-labelme: .tools/labelme/installed
	$(REAL_TOOL_TEST) tests/labeling/real/test_files.py $(ARGS)

# ARGS go to `tokencx explain`: --model, --bank, --method. A second run reuses the maps.
benchmark-threshold: setup
	@mkdir -p .tools
	$(BIN)/tokencx explain $(DATA)/pets/images --format json --out .tools/pets $(ARGS) > .tools/pets.jsonl
	$(BIN)/python -m benchmarks quality.threshold $(DATA)/pets .tools/pets.jsonl

# A second run resumes; delete the ledger after a change. ARGS: --sets, --refine.
benchmark-outlines: .venv/installed-dev
	@mkdir -p .tools
	$(BIN)/python -m benchmarks quality.outlines $(DATA) .tools/outlines.jsonl $(ARGS)

benchmark-regions: setup
	$(BIN)/python -m benchmarks speed.regions

# moto stands in for S3. Datumaro, the library behind CVAT's formats, reads the CVAT file.
PACKAGES_label-studio := label-studio==1.23.2 'moto[s3]' flask flask-cors
PACKAGES_fiftyone := 'fiftyone==1.22.*' pillow-heif pydantic-settings
PACKAGES_labelme := labelme==6.3.1 datumaro==1.13.12

$(foreach tool,label-studio fiftyone labelme,.tools/$(tool)/installed): .tools/%/installed: | .venv/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(PACKAGES_$*)
	$(if $(filter fiftyone,$*),$(BIN)/uv pip install --quiet --python $(@D) --no-deps --editable .)
	@touch $@

.tools/mongodb/bin/mongod:
	@command -v micromamba > /dev/null || { echo "MongoDB needs micromamba on PATH."; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/mongodb --channel conda-forge mongodb
