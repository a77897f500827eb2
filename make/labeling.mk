# Tests against the real labeling tools. Each tool gets an environment of its own under .tools/:
# Label Studio pins its own Redis client, FiftyOne brings a web stack, and LabelMe is GPL.
UV := $(BIN)/uv

.tools/label-studio/installed: | .venv/installed-dev
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) label-studio==1.23.2
	@touch $@

.tools/fiftyone/installed: | .venv/installed-dev
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) fiftyone==1.22.*
	@touch $@

.tools/mongodb/bin/mongod:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/mongodb --channel conda-forge mongodb

.tools/labelme/installed: | .venv/installed-dev
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D) labelme==6.3.1 datumaro==1.13.12
	@touch $@
