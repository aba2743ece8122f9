// Seats reminds each customer whose seat hold lapsed. Any number of workers can share the subscription.
//
// The server remembers what has been acknowledged, so a worker keeps no state and may be killed at any time: what it
// held is delivered again when the lease ends.
package main

//go:generate sh generate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "example.com/seats/generated/lapsedb/v1"
)

const container = "seats"

type worker struct {
	client       pb.ExpirationServiceClient
	subscription string
	lease        time.Duration
	// How long a reminder pretends to take.
	work time.Duration
}

// remind can get an expiration twice. A real sender passes on its shard and sequence as an idempotency key.
func (w worker) remind(expiration *pb.Expiration) error {
	var hold struct {
		Customer *string `json:"customer"`
	}
	if err := json.Unmarshal([]byte(expiration.GetItem().GetJson()), &hold); err != nil {
		return err
	}
	if hold.Customer == nil {
		return errors.New("the hold names no customer")
	}
	time.Sleep(w.work)
	key := fmt.Sprintf("%d/%d", expiration.GetShard(), expiration.GetSequence())
	fmt.Printf("%s: remind %q of %q\n", key, *hold.Customer, expiration.GetItem().GetId())
	return nil
}

// keepLeases extends the leases until ctx ends, so that slow work is not given to a second worker.
func (w worker) keepLeases(ctx context.Context, deliveries []*pb.Delivery) {
	request := &pb.ModifyLeasesRequest{Container: container, Subscription: w.subscription, Lease: durationpb.New(w.lease)}
	for _, delivery := range deliveries {
		request.AckIds = append(request.AckIds, delivery.GetAckId())
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(w.lease / 3):
		}
		reply, err := callRepeatable(ctx, w.client.ModifyLeases, request)
		if err != nil && ctx.Err() == nil {
			log.Printf("the leases were not extended: %s", describe(err))
		} else if lost := len(reply.GetStaleAckIds()); lost > 0 {
			log.Printf("lost %d leases: that work may be done twice", lost)
		}
	}
}

// handle does the work of one pull, and tells the server how each part went.
func (w worker) handle(ctx context.Context, deliveries []*pb.Delivery) error {
	log.Printf("pulled %d", len(deliveries))
	working, stop := context.WithCancel(ctx)
	var keeper sync.WaitGroup
	keeper.Go(func() { w.keepLeases(working, deliveries) })

	done := &pb.AcknowledgeExpirationsRequest{Container: container, Subscription: w.subscription}
	var failed []*pb.ModifyLeasesRequest
	for _, delivery := range deliveries {
		if err := w.remind(delivery.GetExpiration()); err != nil {
			log.Printf("attempt %d failed: %v", delivery.GetAttempt(), err)
			// With no lease it is handed back, and the server spaces out the later attempts. A peek shows the reason.
			failed = append(failed, &pb.ModifyLeasesRequest{
				Container:    container,
				Subscription: w.subscription,
				AckIds:       []string{delivery.GetAckId()},
				Reason:       fmt.Sprintf("%.250s", err),
			})
		} else {
			done.AckIds = append(done.AckIds, delivery.GetAckId())
		}
	}
	// An extension that came after a hand-back would put off the next attempt.
	stop()
	keeper.Wait()

	// Only after the work, so that a crash repeats a reminder and never loses one.
	if len(done.AckIds) > 0 {
		if _, err := callRepeatable(ctx, w.client.AcknowledgeExpirations, done); err != nil {
			return err
		}
		log.Printf("acknowledged %d", len(done.AckIds))
	}
	for _, request := range failed {
		if _, err := callRepeatable(ctx, w.client.ModifyLeases, request); err != nil {
			return err
		}
	}
	return nil
}

func run(ctx context.Context) error {
	lease, leaseErr := time.ParseDuration(setting("LEASE_SECONDS", "30") + "s")
	work, workErr := time.ParseDuration(setting("WORK_SECONDS", "0") + "s")
	if err := errors.Join(leaseErr, workErr); err != nil {
		return err
	}
	channel, err := connect()
	if err != nil {
		return err
	}
	defer channel.Close()
	w := worker{pb.NewExpirationServiceClient(channel), setting("SUBSCRIPTION", "reminders"), lease, work}
	if slices.Contains(os.Args[1:], "demo") {
		if err := abandonSeat(ctx, channel, w.subscription); err != nil {
			return err
		}
	}

	pull := &pb.PullExpirationsRequest{
		Container:    container,
		Subscription: w.subscription,
		MaxCount:     10,
		Lease:        durationpb.New(lease),
		Wait:         durationpb.New(20 * time.Second),
	}
	for {
		reply, err := callRepeatable(ctx, w.client.PullExpirations, pull)
		if len(reply.GetDeliveries()) > 0 {
			err = w.handle(ctx, reply.GetDeliveries())
		}
		if err != nil {
			return err
		}
	}
}

func main() {
	log.SetFlags(0)
	log.Fatal(describe(run(context.Background())))
}
