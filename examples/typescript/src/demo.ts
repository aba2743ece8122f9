// Gives a worker something to do on a new server.

import { callRepeatable, connect, hasReason } from "./client.js";
import { AdminServiceClient, CreateContainerRequest, CreateSubscriptionRequest } from "./generated/lapsedb/v1/admin_service.js";
import { ItemServiceClient, UpsertItemRequest } from "./generated/lapsedb/v1/item_service.js";

const allow = (reason: string) => (error: unknown) => {
  if (!hasReason(error, reason)) throw error;
};

/** Makes the container and the subscription if they are absent, and a hold that lapses in a second. */
export async function abandonSeat({ container, subscription }: { container: string; subscription: string }): Promise<void> {
  const [admin, items] = [connect(AdminServiceClient), connect(ItemServiceClient)];
  const seats = CreateContainerRequest.create({ container, defaultTimeToLive: -1 });
  await callRepeatable((...call) => admin.createContainer(seats, ...call)).catch(allow("CONTAINER_EXISTS"));
  const queue = CreateSubscriptionRequest.create({ container, subscription });
  await callRepeatable((...call) => admin.createSubscription(queue, ...call)).catch(allow("SUBSCRIPTION_EXISTS"));
  const hold = UpsertItemRequest.create({ container, json: '{"id": "demo", "customer": "customer-7", "ttl": 1}' });
  await callRepeatable((...call) => items.upsertItem(hold, ...call));
}
