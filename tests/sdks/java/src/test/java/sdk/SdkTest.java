package sdk;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.azure.cosmos.ChangeFeedProcessor;
import com.azure.cosmos.ChangeFeedProcessorBuilder;
import com.azure.cosmos.CosmosAsyncClient;
import com.azure.cosmos.CosmosClient;
import com.azure.cosmos.CosmosClientBuilder;
import com.azure.cosmos.CosmosContainer;
import com.azure.cosmos.CosmosDatabase;
import com.azure.cosmos.CosmosException;
import com.azure.cosmos.models.ChangeFeedOperationType;
import com.azure.cosmos.models.ChangeFeedPolicy;
import com.azure.cosmos.models.ChangeFeedProcessorItem;
import com.azure.cosmos.models.ChangeFeedProcessorOptions;
import com.azure.cosmos.models.CosmosBatch;
import com.azure.cosmos.models.CosmosBulkOperations;
import com.azure.cosmos.models.CosmosContainerProperties;
import com.azure.cosmos.models.CosmosItemIdentity;
import com.azure.cosmos.models.CosmosItemOperation;
import com.azure.cosmos.models.CosmosPatchOperations;
import com.azure.cosmos.models.PartitionKey;
import com.azure.cosmos.models.SqlParameter;
import com.azure.cosmos.models.SqlQuerySpec;
import com.fasterxml.jackson.databind.node.JsonNodeFactory;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

/** Azure's Java SDK against a server on a test clock. {@code .ci/sdks} starts that. */
@Timeout(90)
class SdkTest {
  private static final PartitionKey ADA = new PartitionKey("ada");
  private static final CosmosClientBuilder BUILDER =
      new CosmosClientBuilder()
          .endpoint(System.getenv("COSMOS_ENDPOINT"))
          .key(System.getenv("COSMOS_KEY"))
          .contentResponseOnWriteEnabled(true)
          .gatewayMode();
  private static final CosmosClient CLIENT = BUILDER.buildClient();
  private static final CosmosDatabase DATABASE =
      CLIENT.getDatabase(
          CLIENT.createDatabaseIfNotExists("java " + UUID.randomUUID()).getProperties().getId());

  @AfterAll
  static void close() {
    DATABASE.delete();
    CLIENT.close();
  }

  private static void advance(int seconds) throws Exception {
    String url = System.getenv("CONSOLE") + "/api/lapsedb.v1.TestClockService/AdvanceTime";
    HttpRequest request =
        HttpRequest.newBuilder(URI.create(url))
            .header("content-type", "application/json")
            .POST(HttpRequest.BodyPublishers.ofString("{\"duration\": \"" + seconds + "s\"}"))
            .build();
    var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.discarding());
    assertEquals(200, reply.statusCode());
  }

  private static CosmosContainerProperties define(String path, Integer ttl) {
    return new CosmosContainerProperties(UUID.randomUUID().toString(), path)
        .setDefaultTimeToLiveInSeconds(ttl);
  }

  private static CosmosContainer create(CosmosContainerProperties properties) {
    DATABASE.createContainerIfNotExists(properties);
    return DATABASE.getContainer(properties.getId());
  }

  private static Integer setDefault(CosmosContainer container, Integer ttl) {
    container.replace(container.read().getProperties().setDefaultTimeToLiveInSeconds(ttl));
    return container.read().getProperties().getDefaultTimeToLiveInSeconds();
  }

  private static ObjectNode item(String id) {
    return JsonNodeFactory.instance.objectNode().put("id", id).put("user", "ada");
  }

  private static List<String> ids(CosmosContainer container) {
    String query = "SELECT VALUE c.id FROM c ORDER BY c.id";
    return container.queryItems(query, null, String.class).stream().toList();
  }

  @Test
  void containerDefault() throws Exception {
    CosmosContainer carts = create(define("/user", 60));
    carts.createItem(item("first"));
    advance(30);
    assertEquals(20, setDefault(carts, 20));
    assertEquals(List.of(), ids(carts));

    assertEquals(-1, setDefault(carts, -1));
    carts.createItem(item("lasting"));
    carts.createItem(item("brief").put("ttl", 5));
    advance(100);
    assertEquals(List.of("lasting"), ids(carts));

    assertNull(setDefault(carts, null));
    carts.createItem(item("spared").put("ttl", 5));
    advance(100);
    assertEquals(List.of("lasting", "spared"), ids(carts));
  }

  @Test
  void itemTtl() throws Exception {
    CosmosContainer carts = create(define("/user", 60));
    carts.createItem(item("renewed").put("ttl", 10));
    carts.createItem(item("shortened").put("ttl", 100));
    carts.createItem(item("inheriting").put("ttl", 10));
    carts.createItem(item("never").put("ttl", -1));
    advance(9);
    ObjectNode renewed = carts.readItem("renewed", ADA, ObjectNode.class).getItem();
    carts.replaceItem(renewed, "renewed", ADA, null);
    carts.replaceItem(item("shortened").put("ttl", 1), "shortened", ADA, null);
    CosmosPatchOperations inherit = CosmosPatchOperations.create().remove("/ttl");
    carts.patchItem("inheriting", ADA, inherit, ObjectNode.class);
    advance(9);
    assertEquals(List.of("inheriting", "never", "renewed"), ids(carts));
    advance(51);
    assertEquals(List.of("never"), ids(carts));
    CosmosException gone =
        assertThrows(CosmosException.class, () -> carts.readItem("renewed", ADA, ObjectNode.class));
    assertEquals(404, gone.getStatusCode());
  }

  @Test
  void queriesBatchesAndBulk() {
    CosmosContainer orders = create(define("/user", null));
    CosmosBatch batch = CosmosBatch.createCosmosBatch(ADA);
    List<CosmosItemOperation> bulk = new ArrayList<>();
    for (int n = 0; n < 3; n++) {
      batch.createItemOperation(item("" + n).put("n", n));
      ObjectNode other = item("" + n).put("n", n).put("user", "bob");
      bulk.add(CosmosBulkOperations.getCreateItemOperation(other, new PartitionKey("bob")));
    }
    assertTrue(orders.executeCosmosBatch(batch).isSuccessStatusCode());
    assertEquals(409, orders.executeCosmosBatch(batch).getStatusCode());
    for (var result : orders.executeBulkOperations(bulk)) {
      assertEquals(201, result.getResponse().getStatusCode());
    }

    String text = "SELECT VALUE c.n FROM c WHERE c.n >= @least ORDER BY c.n DESC";
    SqlQuerySpec query = new SqlQuerySpec(text, new SqlParameter("@least", 1));
    var pages = orders.queryItems(query, null, Integer.class).streamByPage(3);
    assertEquals(List.of(List.of(2, 2, 1), List.of(1)), pages.map(p -> p.getResults()).toList());
    assertEquals(3, orders.readAllItems(ADA, ObjectNode.class).stream().count());
    var wanted = List.of(new CosmosItemIdentity(ADA, "1"), new CosmosItemIdentity(ADA, "2"));
    assertEquals(2, orders.readMany(wanted, ObjectNode.class).getResults().size());
  }

  @Test
  void changeFeedProcessors() throws Exception {
    var allVersions = ChangeFeedPolicy.createAllVersionsAndDeletesPolicy(Duration.ofMinutes(10));
    CosmosContainer carts = create(define("/user", 5).setChangeFeedPolicy(allVersions));
    CosmosContainer leases = create(define("/id", null));
    BlockingQueue<ChangeFeedProcessorItem> latest = new LinkedBlockingQueue<>();
    BlockingQueue<ChangeFeedProcessorItem> all = new LinkedBlockingQueue<>();

    try (CosmosAsyncClient client = BUILDER.buildAsyncClient()) {
      var database = client.getDatabase(DATABASE.getId());
      List<ChangeFeedProcessor> processors = new ArrayList<>();
      for (var queue : List.of(latest, all)) {
        var options =
            new ChangeFeedProcessorOptions()
                .setLeasePrefix(queue == latest ? "latest" : "all")
                .setFeedPollDelay(Duration.ofMillis(100));
        var builder =
            new ChangeFeedProcessorBuilder()
                .hostName("test")
                .feedContainer(database.getContainer(carts.getId()))
                .leaseContainer(database.getContainer(leases.getId()))
                .options(options);
        processors.add(
            (queue == latest
                    ? builder.handleLatestVersionChanges(changes -> queue.addAll(changes))
                    : builder.handleAllVersionsAndDeletesChanges(changes -> queue.addAll(changes)))
                .buildChangeFeedProcessor());
      }
      processors.forEach(processor -> processor.start().block());

      // Each starts from the moment at which it first reads, which is some time after start().
      while (latest.isEmpty() || all.isEmpty()) {
        carts.upsertItem(item("probe").put("ttl", -1));
        Thread.sleep(100);
      }
      carts.createItem(item("a").put("total", 7));
      assertEquals(7, next(latest).getCurrent().get("total").asInt());
      assertEquals(
          ChangeFeedOperationType.CREATE, next(all).getChangeFeedMetaData().getOperationType());
      advance(5);
      ChangeFeedProcessorItem expiry = next(all);
      assertTrue(expiry.getChangeFeedMetaData().isTimeToLiveExpired());
      assertEquals(7, expiry.getPrevious().get("total").asInt());
      assertEquals(1, processors.get(0).getCurrentState().block().size());
      processors.forEach(processor -> processor.stop().block());
    }
  }

  /** The next change that is not of the probe. */
  private static ChangeFeedProcessorItem next(BlockingQueue<ChangeFeedProcessorItem> changes)
      throws InterruptedException {
    while (true) {
      ChangeFeedProcessorItem change = changes.poll(60, TimeUnit.SECONDS);
      var current = change.getCurrent();
      if (current == null || !current.path("id").asText().equals("probe")) {
        return change;
      }
    }
  }
}
