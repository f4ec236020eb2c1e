"""Only the page that was opened at the printed address reads solutions and posts ratings."""

import pytest
from fastapi.testclient import TestClient

from prmflow.pages.review.site import PAGE_HEADER, TOKEN_HEADER
from support.reviewing import TOKEN, app_of, empty_workspace, labels_in, queue_of, sampled, with_trees

OWN = {TOKEN_HEADER: TOKEN, "Origin": "http://127.0.0.1:8420"}


@pytest.fixture
def queue(tmp_path):
    return queue_of(with_trees(empty_workspace(tmp_path), [sampled("Secret?", (["One."], False))]))


@pytest.fixture
def client(queue):
    """It calls the app directly, and opens no socket."""
    return TestClient(app_of(queue), base_url="http://127.0.0.1:8420")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        OWN | {TOKEN_HEADER: TOKEN[:-1]},
        OWN | {"Origin": "http://127.0.0.1:8421"},
        OWN | {"Origin": "null"},
        OWN | {PAGE_HEADER: "/of-another-workspace"},
        OWN | {"Host": "site.invalid:8420", "Origin": "http://site.invalid:8420"},
        {TOKEN_HEADER: TOKEN, "Host": "localhost.site.invalid"},
    ],
)
def test_a_request_from_elsewhere_is_refused(queue, client, headers):
    [key] = queue.candidates
    rating = {"solution": key, "step": 0, "rating": "right"}
    responses = [
        client.post("/api/rate", json=rating, headers=headers),
        client.post("/api/next", json={}, headers=headers),
    ]
    responses += [client.get(f"/api/{route}/{key}", headers=headers) for route in ("hints", "ratings", "solution")]
    responses.append(client.post("/api/rated", json={"words": ""}, headers=headers))
    assert {response.status_code for response in responses} == {403}
    assert labels_in(queue.file.workspace) == []
    assert client.post("/api/rate", json=rating, headers=OWN).status_code == 200
    assert labels_in(queue.file.workspace) == [["right"]]


def test_the_page_itself_holds_no_data_and_works_through_a_tunnel(client):
    response = client.get("/", headers={"Host": "localhost:9000"})
    assert response.status_code == 200
    assert "Secret" not in response.text
    assert TOKEN not in response.text
    policy = response.headers["Content-Security-Policy"]
    assert ("default-src 'none'" in policy, "frame-ancestors 'none'" in policy, "unsafe" in policy) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("change", "status"),
    [({"solution": "other"}, 404), ({"step": 1}, 404), ({"step": -1}, 422), ({"rating": "ok"}, 422)],
)
def test_a_rating_of_no_step_is_refused(queue, client, change, status):
    rating = {"solution": next(iter(queue.candidates)), "step": 0, "rating": "right"}
    assert client.post("/api/rate", json=rating | change, headers=OWN).status_code == status
    assert labels_in(queue.file.workspace) == []
