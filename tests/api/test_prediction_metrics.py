from collections import Counter

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.support import encode, explain, picture, serving
from tests.deploy.cluster import job_when, results, submitted
from tokencx_api.prediction_metrics import OTHER, PredictionMetrics


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples if sample.name == name]


@pytest.mark.slow
def test_requests_and_jobs_are_counted_once_by_their_likeliest_class(settings):
    with serving(settings) as client:
        single = explain(client, encode(picture()))["predictions"][0]
        photos = [encode(picture(seed)) for seed in range(3)] + [b"not a photo"]
        url = submitted(client.post("/jobs", files=[("image", data) for data in photos]))
        job_when(client, url)
        tops = [line["predictions"][0] for line in results(client, url)[:3]]
        client.get("/metrics")
        text = client.get("/metrics").text
    counts = samples(text, "tokencx_predictions_total")
    expected = Counter([("request", single["label"]), *(("job", top["label"]) for top in tops)])
    assert {(own.labels["source"], own.labels["class"]): own.value for own in counts} == expected
    sums = {own.labels["source"]: own.value for own in samples(text, "tokencx_confidence_sum")}
    in_job = sum(top["probability"] for top in tops)
    assert sums == pytest.approx({"request": single["probability"], "job": in_job})


def test_the_series_are_bounded_and_no_photo_is_lost():
    metrics = PredictionMetrics(registry := CollectorRegistry())
    for model in range(20):
        for label in range(150):
            metrics.count(f"m{model}", "request", f'"{label}"\n', 0.5)
    counts = samples(generate_latest(registry).decode(), "tokencx_predictions_total")
    assert (len(counts), sum(own.value for own in counts)) == (17 * 101, 20 * 150)
    assert {own.value for own in counts if own.labels["class"] == OTHER} == {50, 200}
