package main

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "example.com/seats/generated/lapsedb/v1"
)

// abandonSeat makes the container and the subscription if they are absent, and a hold that lapses in a second.
func abandonSeat(ctx context.Context, channel *grpc.ClientConn, subscription string) error {
	admin, items := pb.NewAdminServiceClient(channel), pb.NewItemServiceClient(channel)
	seats := &pb.CreateContainerRequest{Container: container, DefaultTimeToLive: proto.Int32(-1)}
	if _, err := callRepeatable(ctx, admin.CreateContainer, seats); err != nil && reason(err) != "CONTAINER_EXISTS" {
		return err
	}
	queue := &pb.CreateSubscriptionRequest{Container: container, Subscription: subscription}
	if _, err := callRepeatable(ctx, admin.CreateSubscription, queue); err != nil && reason(err) != "SUBSCRIPTION_EXISTS" {
		return err
	}
	hold := &pb.UpsertItemRequest{Container: container, Json: `{"id": "demo", "customer": "customer-7", "ttl": 1}`}
	_, err := callRepeatable(ctx, items.UpsertItem, hold)
	return err
}
