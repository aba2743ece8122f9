package seats;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.protobuf.Duration;
import io.grpc.StatusRuntimeException;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;
import lapsedb.v1.AcknowledgeExpirationsRequest;
import lapsedb.v1.Delivery;
import lapsedb.v1.Expiration;
import lapsedb.v1.ExpirationServiceGrpc;
import lapsedb.v1.ModifyLeasesRequest;
import lapsedb.v1.PullExpirationsRequest;

/**
 * Reminds each customer whose seat hold lapsed. Any number of workers can share the subscription.
 *
 * <p>The server remembers what has been acknowledged, so a worker keeps no state and may be killed
 * at any time: what it held is delivered again when the lease ends.
 */
public final class Worker {
  private static final String CONTAINER = "seats";

  private final Client client;
  private final String subscription = Client.setting("SUBSCRIPTION").orElse("reminders");
  private final long leaseSeconds = Client.setting("LEASE_SECONDS").map(Long::valueOf).orElse(30L);

  /** How long a reminder pretends to take. */
  private final long workSeconds = Client.setting("WORK_SECONDS").map(Long::valueOf).orElse(0L);

  private Worker(Client client) {
    this.client = client;
  }

  /** Works until the server refuses for good. With the argument "demo", it first holds a seat. */
  public static void main(String[] arguments) throws InterruptedException {
    try {
      Worker worker = new Worker(new Client());
      if (List.of(arguments).contains("demo")) {
        Demo.abandonSeat(worker.client, CONTAINER, worker.subscription);
      }
      worker.run();
    } catch (IOException | RuntimeException error) {
      System.err.println(Client.describe(error));
      System.exit(1);
    }
  }

  private void run() throws InterruptedException {
    PullExpirationsRequest pull =
        PullExpirationsRequest.newBuilder()
            .setContainer(CONTAINER)
            .setSubscription(subscription)
            .setMaxCount(10)
            .setLease(Duration.newBuilder().setSeconds(leaseSeconds))
            .setWait(Duration.newBuilder().setSeconds(20))
            .build();
    while (true) {
      var reply = client.callRepeatable(ExpirationServiceGrpc.getPullExpirationsMethod(), pull);
      if (reply.getDeliveriesCount() > 0) {
        handle(reply.getDeliveriesList());
      }
    }
  }

  /** Does the work of one pull, and tells the server how each part went. */
  private void handle(List<Delivery> deliveries) throws InterruptedException {
    System.err.println("pulled " + deliveries.size());
    Thread keeper = new Thread(() -> keepLeases(deliveries));
    keeper.start();

    var done = AcknowledgeExpirationsRequest.newBuilder();
    List<ModifyLeasesRequest> failed = new ArrayList<>();
    try {
      for (Delivery delivery : deliveries) {
        try {
          remind(delivery.getExpiration());
          done.addAckIds(delivery.getAckId());
        } catch (RuntimeException error) {
          System.err.printf("attempt %d failed: %s%n", delivery.getAttempt(), error);
          // With no lease it is handed back, and the server spaces out the later attempts. A peek
          // shows the reason.
          String reason = String.format("%.300s", error);
          failed.add(modification(List.of(delivery)).setReason(reason).build());
        }
      }
    } finally {
      // An extension that came after a hand-back would put off the next attempt.
      keeper.interrupt();
      keeper.join();
    }

    // Only after the work, so that a crash repeats a reminder and never loses one.
    if (done.getAckIdsCount() > 0) {
      done.setContainer(CONTAINER).setSubscription(subscription);
      client.callRepeatable(ExpirationServiceGrpc.getAcknowledgeExpirationsMethod(), done.build());
      System.err.println("acknowledged " + done.getAckIdsCount());
    }
    for (ModifyLeasesRequest request : failed) {
      client.callRepeatable(ExpirationServiceGrpc.getModifyLeasesMethod(), request);
    }
  }

  /**
   * An expiration can arrive twice. A real sender passes on its shard and sequence as an
   * idempotency key.
   */
  private void remind(Expiration expiration) throws InterruptedException {
    JsonObject hold = JsonParser.parseString(expiration.getItem().getJson()).getAsJsonObject();
    JsonElement customer = hold.get("customer");
    if (customer == null || !customer.isJsonPrimitive()) {
      throw new IllegalArgumentException("the hold names no customer");
    }
    TimeUnit.SECONDS.sleep(workSeconds);
    String key = expiration.getShard() + "/" + expiration.getSequence();
    System.out.printf("%s: remind %s of %s%n", key, customer, hold.get("id"));
  }

  /** Extends the leases until interrupted, so that slow work is not given to a second worker. */
  private void keepLeases(List<Delivery> deliveries) {
    ModifyLeasesRequest request =
        modification(deliveries).setLease(Duration.newBuilder().setSeconds(leaseSeconds)).build();
    try {
      while (true) {
        Thread.sleep(leaseSeconds * 1_000 / 3);
        var reply = client.callRepeatable(ExpirationServiceGrpc.getModifyLeasesMethod(), request);
        int lost = reply.getStaleAckIdsCount();
        if (lost > 0) {
          System.err.printf("lost %d leases: that work may be done twice%n", lost);
        }
      }
    } catch (StatusRuntimeException error) {
      System.err.println("the leases were not extended: " + Client.describe(error));
    } catch (InterruptedException workIsDone) {
      Thread.currentThread().interrupt();
    }
  }

  private ModifyLeasesRequest.Builder modification(List<Delivery> deliveries) {
    return ModifyLeasesRequest.newBuilder()
        .setContainer(CONTAINER)
        .setSubscription(subscription)
        .addAllAckIds(deliveries.stream().map(Delivery::getAckId).toList());
  }
}
