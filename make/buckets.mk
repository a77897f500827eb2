.PHONY: seaweedfs
test: seaweedfs

# The S3 server that tests/buckets and the benchmark speed.buckets run on loopback.
seaweedfs:
	@docker/install-tool seaweedfs
