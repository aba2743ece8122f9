"""Azure's Python SDK against a server on a test clock. `.ci/sdks` starts that."""

import json
import os
import time
import urllib.request
import uuid

import pytest
from azure.cosmos import CosmosClient, PartitionKey, exceptions

KEY = PartitionKey(path="/user")


def advance(seconds):
    url = os.environ["CONSOLE"] + "/api/lapsedb.v1.TestClockService/AdvanceTime"
    body = json.dumps({"duration": f"{seconds}s"}).encode()
    urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})).close()


def ids(container):
    return sorted(item["id"] for item in container.read_all_items())


@pytest.fixture
def database():
    with CosmosClient(os.environ["COSMOS_ENDPOINT"], os.environ["COSMOS_KEY"]) as client:
        created = client.create_database(f"python {uuid.uuid4()}")
        yield created
        client.delete_database(created)


def test_a_containers_default(database):
    carts = database.create_container("carts", KEY, default_ttl=60)
    assert carts.read()["defaultTtl"] == 60
    carts.create_item({"id": "first", "user": "ada"})
    advance(30)
    database.replace_container(carts, KEY, default_ttl=20)
    assert ids(carts) == []

    database.replace_container(carts, KEY, default_ttl=-1)
    carts.create_item({"id": "lasting", "user": "ada"})
    carts.create_item({"id": "brief", "user": "ada", "ttl": 5})
    advance(100)
    assert ids(carts) == ["lasting"]

    assert "defaultTtl" not in database.replace_container(carts, KEY, default_ttl=None).read()
    carts.create_item({"id": "spared", "user": "ada", "ttl": 5})
    advance(100)
    assert ids(carts) == ["lasting", "spared"]


def test_an_items_ttl(database):
    carts = database.create_container("carts", KEY, default_ttl=60)
    for name, ttl in [("renewed", 10), ("shortened", 100), ("inheriting", 10), ("never", -1)]:
        carts.create_item({"id": name, "user": "ada", "ttl": ttl})
    advance(9)
    renewed, shortened = carts.read_item("renewed", "ada"), carts.read_item("shortened", "ada")
    carts.replace_item(renewed, renewed)
    carts.replace_item(shortened, {**shortened, "ttl": 1})
    carts.patch_item("inheriting", "ada", [{"op": "remove", "path": "/ttl"}])
    advance(9)
    assert ids(carts) == ["inheriting", "never", "renewed"]
    advance(51)
    assert ids(carts) == ["never"]
    with pytest.raises(exceptions.CosmosResourceNotFoundError):
        carts.read_item("renewed", "ada")
    with pytest.raises(exceptions.CosmosHttpResponseError, match="INVALID_TTL"):
        carts.create_item({"id": "bad", "user": "ada", "ttl": 0})


def test_queries_and_batches(database):
    orders = database.create_container("orders", PartitionKey(["/user", "/day"], kind="MultiHash"))
    for user in ["ada", "bob"]:
        batch = [("create", ({"id": str(n), "user": user, "day": 1, "n": n},)) for n in range(3)]
        assert [result["statusCode"] for result in orders.execute_item_batch(batch, [user, 1])] == [201] * 3
    with pytest.raises(exceptions.CosmosBatchOperationError) as refusal:
        orders.execute_item_batch([("delete", ("0",)), ("delete", ("absent",))], ["ada", 1])
    assert refusal.value.error_index == 1

    text, least = "SELECT VALUE c.n FROM c WHERE c.n >= @least ORDER BY c.n DESC", [{"name": "@least", "value": 1}]
    pages = orders.query_items(text, least, enable_cross_partition_query=True, max_item_count=3).by_page()
    assert [list(page) for page in pages] == [[2, 2, 1], [1]]
    assert list(orders.query_items("SELECT VALUE COUNT(1) FROM c", partition_key=["ada"])) == [3]
    assert list(orders.query_items("SELECT VALUE MAX(c.absent) FROM c", enable_cross_partition_query=True)) == [None]
    assert [item["user"] for item in orders.read_items([("1", ["bob", 1]), ("9", ["ada", 1])])] == ["bob"]


def test_the_change_feed(database):
    carts = database.create_container("carts", KEY, default_ttl=5, change_feed_policy={"retentionDuration": 10})
    assert list(carts.query_items_change_feed(mode="AllVersionsAndDeletes")) == []
    start = carts.client_connection.last_response_headers["etag"]
    for total in [1, 2]:
        carts.upsert_item({"id": "a", "user": "ada", "total": total})
    assert [item["total"] for item in carts.query_items_change_feed(start_time="Beginning", partition_key="ada")] == [2]

    advance(5)
    give_up = time.monotonic() + 60
    while len(changes := list(carts.query_items_change_feed(continuation=start))) < 3:
        assert time.monotonic() < give_up
    assert [change["metadata"]["operationType"] for change in changes] == ["create", "replace", "delete"]
    assert changes[2]["metadata"]["timeToLiveExpired"]
    assert changes[2]["previous"]["total"] == 2
