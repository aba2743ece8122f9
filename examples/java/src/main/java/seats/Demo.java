package seats;

import io.grpc.MethodDescriptor;
import io.grpc.Status.Code;
import io.grpc.StatusRuntimeException;
import lapsedb.v1.AdminServiceGrpc;
import lapsedb.v1.CreateContainerRequest;
import lapsedb.v1.CreateSubscriptionRequest;
import lapsedb.v1.ItemServiceGrpc;
import lapsedb.v1.UpsertItemRequest;

/** Gives a worker something to do on a new server. */
final class Demo {
  private Demo() {}

  /** Makes the container and the subscription if they are absent, and a hold of one second. */
  static void abandonSeat(Client client, String container, String subscription)
      throws InterruptedException {
    var seats = CreateContainerRequest.newBuilder().setContainer(container);
    ensure(
        client,
        AdminServiceGrpc.getCreateContainerMethod(),
        seats.setDefaultTimeToLive(-1).build());
    var queue = CreateSubscriptionRequest.newBuilder().setContainer(container);
    ensure(
        client,
        AdminServiceGrpc.getCreateSubscriptionMethod(),
        queue.setSubscription(subscription).build());
    String hold = "{\"id\": \"demo\", \"customer\": \"customer-7\", \"ttl\": 1}";
    client.callRepeatable(
        ItemServiceGrpc.getUpsertItemMethod(),
        UpsertItemRequest.newBuilder().setContainer(container).setJson(hold).build());
  }

  private static <Q> void ensure(Client client, MethodDescriptor<Q, ?> create, Q request)
      throws InterruptedException {
    try {
      client.callRepeatable(create, request);
    } catch (StatusRuntimeException error) {
      if (error.getStatus().getCode() != Code.ALREADY_EXISTS) {
        throw error;
      }
    }
  }
}
