"""Parquet files in the form that Hugging Face's `datasets` gives them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_shard(path, images, names=None, **columns):
    """`images` holds files or bytes, and `names` the classes of each `ClassLabel` column."""
    cells = [
        {"bytes": one.read_bytes(), "path": one.name} if hasattr(one, "name") else {"bytes": one}
        for one in images
    ]
    features = {"image": {"_type": "Image"}}
    for column, own in (names or {}).items():
        features[column] = {"names": own, "_type": "ClassLabel"}
        if isinstance(columns[column][0], list):
            features[column] = {"feature": features[column], "_type": "List"}
    table = pa.table({"image": pa.array(cells, IMAGE), **columns})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=2)
    return path
