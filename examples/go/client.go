// What any LapseDB client needs: a channel, a token, error reasons, and retries.

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/url"
	"os"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	callTimeout    = 30 * time.Second
	longestBackoff = 2 * time.Second
)

func connect() (*grpc.ClientConn, error) {
	endpoint, err := url.Parse(setting("LAPSEDB_ENDPOINT", "http://127.0.0.1:50051"))
	if err != nil || (endpoint.Scheme != "http" && endpoint.Scheme != "https") {
		return nil, errors.New("LAPSEDB_ENDPOINT must start with http:// or https://")
	}
	transport, port := insecure.NewCredentials(), "80"
	if endpoint.Scheme == "https" {
		transport, port = credentials.NewTLS(nil), "443"
		if roots := os.Getenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"); roots != "" {
			if transport, err = credentials.NewClientTLSFromFile(roots, ""); err != nil {
				return nil, err
			}
		}
	}
	address := endpoint.Host
	if endpoint.Port() == "" {
		address += ":" + port
	}
	// By default gRPC waits up to two minutes to reconnect.
	reconnect := grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: callTimeout}
	reconnect.Backoff.MaxDelay = longestBackoff
	return grpc.NewClient(address, grpc.WithTransportCredentials(transport), grpc.WithConnectParams(reconnect))
}

// setting returns an environment variable, or otherwise if it is unset or empty.
func setting(name, otherwise string) string {
	if value := os.Getenv(name); value != "" {
		return value
	}
	return otherwise
}

// detail returns the error's detail of one type, or nil.
func detail[Detail any](err error) *Detail {
	for _, each := range status.Convert(err).Details() {
		if found, ok := each.(*Detail); ok {
			return found
		}
	}
	return nil
}

// reason returns the server's reason, such as THROTTLED, or the code of an error that it did not send.
func reason(err error) string {
	if info := detail[errdetails.ErrorInfo](err); info != nil {
		return info.GetReason()
	}
	return code.Code(status.Code(err)).String()
}

func describe(err error) string {
	if failure, ok := status.FromError(err); ok {
		return fmt.Sprintf("%s: %s", reason(err), failure.Message())
	}
	return err.Error()
}

// callRepeatable repeats a call for as long as the server is throttling, away or unsure, until ctx ends.
//
// After UNKNOWN, a timeout or a broken connection the call may have been applied, so this is only for calls that are
// harmless twice, as all of ExpirationService's are. A patch that increments is not.
func callRepeatable[Request, Reply any](
	ctx context.Context,
	method func(context.Context, Request, ...grpc.CallOption) (Reply, error),
	request Request,
) (Reply, error) {
	if token := os.Getenv("LAPSEDB_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	passing := []codes.Code{codes.Unavailable, codes.Unknown, codes.DeadlineExceeded, codes.Canceled}
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, longestBackoff) {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		reply, err := method(attempt, request)
		cancel()
		delay := pause
		if advice := detail[errdetails.RetryInfo](err); advice != nil {
			delay = advice.GetRetryDelay().AsDuration()
		} else if ctx.Err() != nil || !slices.Contains(passing, status.Code(err)) {
			return reply, err
		}
		log.Printf("%s (retrying in %v)", describe(err), delay)
		select {
		case <-ctx.Done():
			return reply, ctx.Err()
		case <-time.After(delay + rand.N(delay/5+1)):
		}
	}
}
